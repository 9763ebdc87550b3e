"""Downloading one file of a model into Hugging Face's cache, and explaining a failed download.

hub.py decides which files are needed. The cache keeps a *snapshot* for each commit of a repository:
a folder, snapshots/<commit>/, with the files that have been downloaded so far. In this file, `name`
is always the repository's name, such as "Qwen/Qwen3-0.6B".
"""

import errno
import logging
from contextlib import suppress
from pathlib import Path

import huggingface_hub

from paged_llama.base.errors import BadInput, first_line


def add_to_snapshot(name: str, path: Path, optional: bool = False) -> None:
    """Download the file that belongs at `path` in a snapshot, from that snapshot's commit.

    If the repository has no such file, `path` stays missing. For an `optional` file, the absence
    is recorded, so that later runs need no network.
    """
    if path.exists():
        return
    snapshot = next(folder for folder in path.parents if folder.parent.name == "snapshots")
    commit = snapshot.name
    file = path.relative_to(snapshot).as_posix()
    if _is_known_to_be_absent(name, file, commit):
        return
    downloaded = download(name, file, commit)
    if optional and not downloaded:
        with suppress(OSError):  # the cache may be read-only
            _absence_marker(name, file, commit).touch()


def _is_known_to_be_absent(name: str, file: str, commit: str) -> bool:
    # This returns a path if the file is cached, None if the cache knows nothing of the file, and a
    # sentinel object if the cache has recorded that the file does not exist.
    answer = huggingface_hub.try_to_load_from_cache(name, file, revision=commit)
    if answer is not None and not isinstance(answer, str):
        return True
    try:
        return _absence_marker(name, file, commit).exists()
    except OSError:
        return False


def _absence_marker(name: str, file: str, commit: str) -> Path:
    """Our own record of a missing file. huggingface_hub does not record a 404 from a mirror."""
    folder = huggingface_hub.cached_assets_path("paged-llama", namespace=name, subfolder=commit)
    return Path(folder) / f"{file.replace('/', '--')}.absent"


def download(name: str, file: str, commit: str | None = None) -> Path | None:
    """Download a file and return its path, or None if the repository has no such file."""
    # Silence the library's warnings, so that a failure gets only our message.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:  # the library lets its HTTP client's exceptions through
        cause = _cause_of_failure(name, error)
        if cause is None:
            return None
        raise BadInput(f"cannot download {file} of {name}: {cause}") from error


def _cause_of_failure(name: str, error: Exception) -> str | None:
    """What went wrong and what to do about it, or None if there is merely no such file."""
    from huggingface_hub import errors  # imported late, because it loads an HTTP client

    if isinstance(error, errors.GatedRepoError):
        return (
            f"it is gated: accept its licence at https://huggingface.co/{name} and run "
            "`hf auth login`, or use the default model, which needs no account"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "there is no such folder or public model: check the name, or run `hf auth login` if "
            "it is private"
        )

    # After a failed request, the library looks in its cache and raises the cache miss. The
    # request's own error is then the `__cause__`.
    origin: BaseException = error
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        origin = error.__cause__
    response = getattr(origin, "response", None)
    status = getattr(response, "status_code", 0)
    if status == 404:
        return None
    if status in (401, 403):
        return f"the server refuses it (HTTP {status}): check the name and `hf auth whoami`"
    if status >= 400:
        return f"the server answers with HTTP {status}: try again later"

    system_error = getattr(error, "errno", None)
    if system_error == errno.ENOSPC or "No space left" in str(error):  # hf_xet gives only text
        return "the disk is full: make room, or set HF_HOME to a folder on another disk"
    if system_error:
        return first_line(error)
    return f"no network, or the connection broke ({first_line(origin)})"
