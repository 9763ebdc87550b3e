"""Signal handling: Ctrl-C, `kill` and a closed terminal all end a command in the same way.

Python turns Ctrl-C into an exception wherever the program happens to be. That has two drawbacks.
A library that is being imported or is compiling may swallow the exception, or report it as its own
error. And an exception in the middle of printing loses finished answers. So the handler acts
according to a `Mode`, which changes as the command proceeds.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from paged_llama.base.terminal import tell

# Windows has no SIGHUP.
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Mode(Enum):
    EXIT = auto()  # while starting: there is nothing to save, so end the process at once
    RAISE = auto()  # while generating: raise KeyboardInterrupt, so that the answers are printed
    DEFER = auto()  # while writing results: finish first


_mode = Mode.EXIT
_received: int | None = None  # the number of the latest signal


def _handle(number: int, frame: object) -> None:
    global _received
    is_second = _received is not None
    _received = number
    if _mode is Mode.EXIT:
        tell("interrupted")
        os._exit(status())
    if _mode is Mode.RAISE or is_second:
        raise KeyboardInterrupt


def status() -> int:
    """The exit status, as a shell reports it: 130 for Ctrl-C, and 143 for SIGTERM."""
    return 128 + (_received or signal.SIGINT)


def install() -> None:
    """Handle the signals from now on, beginning in the mode EXIT."""
    global _mode, _received
    _mode = Mode.EXIT
    _received = None
    if threading.current_thread() is not threading.main_thread():
        return  # only the main thread may set handlers
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores SIGHUP: keep that
            signal.signal(number, _handle)


@contextmanager
def handled() -> Iterator[None]:
    """Install the handlers for the length of this block, and then restore the earlier handlers."""
    global _mode, _received
    earlier = {number: signal.getsignal(number) for number in _SIGNALS}
    install()
    try:
        yield
    finally:
        _mode = Mode.EXIT
        _received = None
        for number, handler in earlier.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def raise_keyboard_interrupts() -> None:
    """Switch to the mode RAISE. If a library has swallowed an earlier signal, raise it here."""
    global _mode
    _mode = Mode.RAISE
    if _received:
        raise KeyboardInterrupt


@contextmanager
def deferred() -> Iterator[None]:
    """Finish this block before acting on a signal. Only a second signal cuts it short."""
    global _mode
    earlier_mode = _mode
    received_earlier = _received
    _mode = Mode.DEFER
    try:
        yield
    finally:
        _mode = earlier_mode
    if _received and not received_earlier:
        raise KeyboardInterrupt
