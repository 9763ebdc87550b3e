"""Finding a model's files: in a local folder, in the download cache, or on Hugging Face.

`name` is the value of --model: a path, or the name of a repository. The files are fetched in three
steps, so that a model that we cannot run is refused before the long download:

    find_config      the config
    find_model       the config and the tokenizer
    fetch_weights    the weights

Each file is requested by name (see downloads.py), as a mirror may be unable to list a repository.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.model.downloads import add_to_snapshot, download
from paged_llama.model.folder import (
    WEIGHT_INDEX,
    describe_other_folder,
    has_weights,
    is_meta,
    meta_shard,
    weight_files,
)

# In order of preference. Many repositories hold both Hugging Face's format and Meta's.
CONFIG_FILES = ("config.json", "params.json", "original/params.json")
OPTIONAL_FILES = (
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    WEIGHT_INDEX,
)
LARGEST_LFS_POINTER = 1024  # bytes. A smaller file of weights is taken for a Git LFS pointer.
_REPOSITORY_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_config(name: str) -> Path:
    """The model's folder, with only its config downloaded. `name` may be a config's path too."""
    if _is_local(name):
        return _local_config(name)
    if not _REPOSITORY_NAME.fullmatch(name):
        raise BadInput(f"--model {name}: there is no such folder", field="model")
    return _cached_config(name) or _downloaded_config(name)


def find_model(name: str) -> Path:
    """The model's folder, with its config and tokenizer downloaded, but not its weights."""
    folder = find_config(name)
    if _is_local(name):
        return folder
    if is_meta(folder):
        add_to_snapshot(name, folder / "tokenizer.model")
    else:
        add_to_snapshot(name, folder / "tokenizer.json")
        add_to_snapshot(name, folder / "tokenizer_config.json", optional=True)
        fetch_extras(name, [folder / file for file in OPTIONAL_FILES])
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """Download the weights into the folder that `find_model` gave, unless they are there."""
    if _is_local(name):
        return
    if not has_weights(folder):
        note(f"downloading {name}; later runs need no network")
    for path in weight_files(folder):
        add_to_snapshot(name, path)
        if not path.exists():
            raise BadInput(f"{name} has no {path.name} (pytorch_model.bin and GGUF are not read)")
    if is_meta(folder):
        _fetch_further_shards(name, folder)


def fetch_extras(name: str, paths: list[Path], insist: bool = True) -> None:
    """Download optional files, which the repository may not have.

    A model that another program has downloaded should work offline, but its cache may not record
    which optional files are absent. So a failed download raises only if the weights are missing
    too and `insist` is set. Otherwise, it prints a note.
    """
    if _is_local(name):
        return
    try:
        for path in paths:
            add_to_snapshot(name, path, optional=True)
    except BadInput as error:
        if insist and not has_weights(paths[0].parent):
            raise
        missing = ", ".join(path.name for path in paths if not path.exists())
        note(f"{error}. Going on without {missing}, which the model may or may not have")


def weight_bytes(name: str) -> int | None:
    """The total size of the weight files, or None if it is unknown. Downloads no weights.

    The index file has a total too, but that total can be wrong.
    """
    with suppress(Exception):  # a missing file, or any error of the HTTP client
        folder = find_config(name)
        if _is_local(name) or has_weights(folder):
            sizes = [path.stat().st_size for path in weight_files(folder)]
            return sum(sizes) if min(sizes) >= LARGEST_LFS_POINTER else None
        add_to_snapshot(name, folder / WEIGHT_INDEX, optional=True)
        urls = [huggingface_hub.hf_hub_url(name, path.name) for path in weight_files(folder)]
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls) or None
    return None


def _is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _local_config(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_file():
        if path.name not in CONFIG_FILES:
            raise BadInput(f"--model {name} is a file not called config.json: give its folder")
        return path.parent
    folder = _best_folder([path / file for file in CONFIG_FILES])
    if folder is None:
        no_config = "holds no model: it has neither config.json nor params.json"
        raise BadInput(f"{name} {describe_other_folder(path) or no_config}")
    return folder


def _cached_config(name: str) -> Path | None:
    try:
        found = [huggingface_hub.try_to_load_from_cache(name, file) for file in CONFIG_FILES]
    except ValueError:  # an invalid repository name, which the download will report
        return None
    return _best_folder([Path(path) for path in found if isinstance(path, str)])


def _downloaded_config(name: str) -> Path:
    for file in CONFIG_FILES:
        config = download(name, file)
        if config:
            return config.parent
    adapter = download(name, "adapter_config.json")
    if adapter:
        raise BadInput(f"{name} {describe_other_folder(adapter.parent)}")
    raise BadInput(f"there is no model {name} with a config.json or params.json: check the name")


def _best_folder(configs: list[Path]) -> Path | None:
    """The folder of the first existing config, preferring a folder that also has the weights.

    A user may have downloaded only the weights in original/, which are in Meta's format.
    """
    folders = [path.parent for path in configs if path.exists()]
    for folder in folders:
        if has_weights(folder):
            return folder
    return folders[0] if folders else None


def _fetch_further_shards(name: str, folder: Path) -> None:
    """Meta's format does not list its shards, so download them in turn until one is missing."""
    while True:
        next_shard = meta_shard(folder, len(weight_files(folder)))
        fetch_extras(name, [next_shard])
        if not next_shard.exists():
            return
