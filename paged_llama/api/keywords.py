"""Messages name a setting by its flag. A caller in Python knows it by its keyword."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from paged_llama.base.errors import BadInput, OutOfMemory

KEYWORDS = {
    "--attention": "attention",
    "--block-size": "block_size",
    "--device": "device",
    "--dtype": "dtype",
    "--kv-memory": "kv_memory",
    "--max-batch-tokens": "max_num_batched_tokens",
    "--max-running": "max_num_seqs",
    "--max-seq-len": "max_model_len",
    "--model": "model",
    "--num-blocks": "num_blocks",
    "--quantization": "quantization",
}
# A flag begins a word. The dashes in a path such as models--Org--Name do not.
_FLAG = re.compile(r"(?<![^\s(])--[a-z][a-z-]*")


@contextmanager
def errors_in_keywords() -> Iterator[None]:
    """Spell the flags in an error's message as `LLM`'s keywords."""
    try:
        yield
    except (BadInput, OutOfMemory) as error:
        message = _FLAG.sub(lambda flag: KEYWORDS.get(flag[0], flag[0]), str(error))
        error.args = (message,)
        raise
