"""Finding a model's files: in a folder, in the download cache, or on Hugging Face.

Files are asked for by name, as a mirror may be unable to list a repository.
"""

import errno
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.model.config import is_meta, read_json

# Many repositories hold both formats. Meta's is fetched only where it is the only one.
_CONFIGS = ("config.json", "params.json", "original/params.json")
_INDEX = "model.safetensors.index.json"
_EXTRAS = ("chat_template.jinja", "generation_config.json", "special_tokens_map.json", _INDEX)


def find_config(name: str) -> Path:
    """The folder with the config, which is all that this downloads. `name` may be that file."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if path.name in _CONFIGS:
            return path.parent
        raise BadInput(f"--model {name} is a file not called config.json: give its folder")
    if _is_local(name):
        if folder := _best([path / file for file in _CONFIGS]):
            return folder
        raise BadInput(f"{name} holds no model: it has neither config.json nor params.json")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise BadInput(f"--model {name}: there is no such folder")
    with suppress(ValueError):  # not a valid name; the download will say so
        cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in _CONFIGS]
        if folder := _best([Path(path) for path in cached if isinstance(path, str)]):
            return folder
    for file in _CONFIGS:
        if found := _download(name, file):
            return found.parent
    raise BadInput(f"there is no model {name} with a config.json or params.json: check the name")


def find_model(name: str) -> Path:
    """The folder with the config and the tokenizer. The weights wait for `fetch_weights`."""
    folder = find_config(name)
    _fetch(name, folder / ("tokenizer.model" if is_meta(folder) else "tokenizer.json"))
    if not is_meta(folder):
        _fetch(name, folder / "tokenizer_config.json", optional=True)
        fetch_extras(name, [folder / file for file in _EXTRAS])
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """Download what `find_model` left for later, if anything."""
    if _is_local(name):
        return
    if not _has_weights(folder):
        note(f"downloading {name}; later runs need no network")
    for path in weight_files(folder):
        if not _fetch(name, path):
            raise BadInput(f"{name} has no {path.name} (pytorch_model.bin and GGUF are not read)")
    while is_meta(folder):  # no file says how many shards there are
        following = folder / f"consolidated.{len(weight_files(folder)):02}.pth"
        fetch_extras(name, [following])
        if not following.exists():
            break


def weight_bytes(name: str) -> int | None:
    """The size of the weights' files, which an index may misstate. None are downloaded."""
    with suppress(Exception):  # a file is missing, or the HTTP client fails in a way of its own
        folder = find_config(name)
        if _is_local(name) or _has_weights(folder):
            sizes = [path.stat().st_size for path in weight_files(folder)]
            return sum(sizes) if min(sizes) >= 1024 else None  # a Git LFS pointer is smaller
        _fetch(name, folder / _INDEX, optional=True)
        urls = (huggingface_hub.hf_hub_url(name, path.name) for path in weight_files(folder))
        return sum(huggingface_hub.get_hf_file_metadata(url).size or 0 for url in urls) or None
    return None


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they are all there."""
    if is_meta(folder):
        numbers = [int(path.suffixes[0][1:]) for path in folder.glob("consolidated.[0-9][0-9].pth")]
        return [folder / f"consolidated.{n:02}.pth" for n in range(max(numbers, default=0) + 1)]
    index = read_json(folder / _INDEX).get("weight_map")
    names = set(map(str, index.values())) if isinstance(index, dict) else set()
    return [folder / name for name in sorted(names) or ["model.safetensors"]]


def _is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _has_weights(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def _best(configs: list[Path]) -> Path | None:
    """Meta's files may be in original/, and that may be the only part with the weights in it."""
    folders = [path.parent for path in configs if path.exists()]
    return next(filter(_has_weights, folders), folders[0] if folders else None)


def _fetch(name: str, path: Path, optional: bool = False) -> bool:
    """Complete a cached snapshot with one file, from the same commit. False if it has none."""
    if _is_local(name):
        return path.exists()
    snapshot = next(folder for folder in path.parents if folder.parent.name == "snapshots")
    file = path.relative_to(snapshot).as_posix()
    absent = snapshot.parents[1] / ".no_exist" / snapshot.name / file
    if path.exists() or absent.exists() or _download(name, file, snapshot.name):
        return path.exists()
    if optional:  # the library leaves this mark for Hugging Face's own 404, but not for a mirror's
        with suppress(OSError):
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
    return False


def fetch_extras(name: str, paths: list[Path], insist: bool = True) -> None:
    """Files that many models do without. A cache filled by another program may not say so."""
    try:
        for path in paths:
            _fetch(name, path, optional=True)
    except BadInput as error:
        if insist and not _has_weights(paths[0].parent):
            raise
        missing = ", ".join(path.name for path in paths if not path.exists())
        note(f"{error}. Going on without {missing}, which the model may or may not have")


def _download(name: str, file: str, commit: str | None = None) -> Path | None:
    """One file, or None if the repository has none by that name."""
    from huggingface_hub import errors  # it imports an HTTP client

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # our one message is enough
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:  # the library passes on those of its HTTP client as they are
        origin = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(origin, "response", None), "status_code", None)
        code = getattr(error, "errno", None)
        if isinstance(error, errors.GatedRepoError):
            cause = f"it is gated: accept its licence at https://huggingface.co/{name} and run "
            cause += "`hf auth login`, or use the default model, which needs no account"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            cause = "there is no such folder or public model: check the name, or run "
            cause += "`hf auth login` if it is private"
        elif status == 404:
            return None
        elif status in (401, 403):
            cause = f"the server refuses it (HTTP {status}): check the name and `hf auth whoami`"
        elif status and status >= 400:
            cause = f"the server answers with HTTP {status}: try again later"
        elif code == errno.ENOSPC or "No space left" in str(error):  # hf_xet gives only the text
            cause = "the disk is full: make room, or set HF_HOME to a folder on another disk"
        elif code:
            cause = first_line(error)
        else:
            cause = f"no network, or the connection broke ({first_line(origin or error)})"
        raise BadInput(f"cannot download {file} of {name}: {cause}") from error
