"""Finding the tokenizer in a model's folder."""

from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.model.folder import is_meta, refuse_lfs_pointer
from paged_llama.model.tokenizer.base import Tokenizer
from paged_llama.model.tokenizer.hugging_face import HuggingFaceTokenizer
from paged_llama.model.tokenizer.meta import MetaTokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer in the model's own format or, failing that, one in the other format."""
    if is_meta(folder):
        names = ["tokenizer.model", "tokenizer.json", "original/tokenizer.model"]
    else:
        names = ["tokenizer.json", "tokenizer.model", "original/tokenizer.model"]
    for name in names:
        path = folder / name
        if path.is_file():
            refuse_lfs_pointer(path)
            return HuggingFaceTokenizer(path) if path.suffix == ".json" else MetaTokenizer(path)
    raise BadInput(f"{folder} has no tokenizer: neither tokenizer.json nor tokenizer.model")
