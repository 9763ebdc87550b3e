"""Translate command-line flags in error messages to `LLM`'s keyword arguments.

The rest of the package writes its messages for the command line. llm.py and engine.py wrap their
calls in `errors_in_keywords`, so that a Python caller reads max_model_len, not --max-seq-len.
"""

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
# A flag comes first, or after a space or "(". This excludes paths such as models--org--name.
_FLAG = re.compile(r"(?<![^\s(])--[a-z][a-z-]*")


@contextmanager
def errors_in_keywords() -> Iterator[None]:
    """Re-raise an error with each flag in its message replaced by the matching keyword."""
    try:
        yield
    except (BadInput, OutOfMemory) as error:
        message = _FLAG.sub(lambda flag: KEYWORDS.get(flag[0], flag[0]), str(error))
        error.args = (message,)
        raise
