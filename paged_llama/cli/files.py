"""Output files, such as plots: checking their paths before a run, and writing them atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.cli import signals

STANDARD_INPUT = 0  # its file descriptor


def check_output(flag: str, path: str | None, inputs: list[str | None]) -> None:
    """Refuse an output that cannot be written, or that is one of the command's input files."""
    if path is None:
        return
    for source in inputs:
        if source and _is_same_file(path, source):
            raise BadInput(f"{flag} {path} would overwrite an input file")
    existed = os.path.lexists(path)
    try:
        open(path, "ab").close()  # appending nothing leaves an existing file as it is
        if not existed:
            os.remove(path)
    except OSError as error:
        raise BadInput(f"{flag}: cannot write {path}: {error.strerror}") from error


def _is_same_file(output: str, source: str) -> bool:
    """Whether two paths name one file, even through links. A `source` of "-" is standard input."""
    try:
        source_stat = os.stat(STANDARD_INPUT if source == "-" else source)
        return os.path.samestat(os.stat(output), source_stat)
    except OSError:  # one of them does not exist
        return False


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    target = Path(os.path.realpath(path))
    # A pipe, a device or a file in a read-only folder cannot be replaced: write it in place.
    replaceable = target.is_file() and os.access(target.parent, os.W_OK)
    try:
        with signals.deferred():
            if os.path.exists(path) and not replaceable:
                yield Path(path)
                return
            # Keep the extension, from which matplotlib takes the format. Keep only the name's last
            # 100 characters, so that the added prefix cannot make the name too long.
            temporary = target.with_name(f".{os.getpid()}.{Path(path).name[-100:]}")
            try:
                yield temporary
                if target.exists():
                    shutil.copymode(target, temporary)
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
