"""How a command ends. An expected failure becomes one line on standard error, and an exit status.

Any other exception is a bug, ours or in an edited script, and keeps its traceback.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import tell
from paged_llama.cli import signals

FAILED = 1
BAD_INPUT = 2
BROKEN_PIPE = 141  # 128 + SIGPIPE, as a shell reports for any program whose pipe was closed


@contextmanager
def guard() -> Iterator[None]:
    """Wrap a whole command: handle signals, and turn expected failures into exit statuses."""
    # Before torch raises "out of memory" on a GPU, it logs warnings that would hide our message.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    _prepare_streams()
    with signals.handled():
        try:
            with _flushed_at_the_end():
                yield
        except BadInput as error:
            _fail(f"error: {error}", BAD_INPUT)
        except MemoryError as error:
            _fail(f"out of memory: {str(error) or 'the machine has no more to give'}", FAILED)
        except KeyboardInterrupt:
            _fail("interrupted", signals.status())
        except BrokenPipeError:  # as in `... | head`, which needs no message
            sys.exit(BROKEN_PIPE)
        except OSError as error:
            _fail(f"error: {first_line(error)}", FAILED)
        finally:
            _silence_broken_streams()


@contextmanager
def _flushed_at_the_end() -> Iterator[None]:
    """Write out buffered output while `guard` can still report a full disk."""
    try:
        yield
    finally:
        sys.stdout.flush()


def _fail(message: str, status: int) -> NoReturn:
    tell(message.replace("\n", " "))
    sys.exit(status)


def _prepare_streams() -> None:
    """Make both output streams safe to write to. A stream that the shell has closed is None."""
    if sys.stderr is None:  # progress bars need somewhere to write
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        _fail("error: standard output is closed, so the results would be lost", FAILED)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can show every character


def _silence_broken_streams() -> None:
    """Redirect each stream that cannot be written to the null device.

    Python flushes both streams again as it exits, and would report the same failure a second time.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
