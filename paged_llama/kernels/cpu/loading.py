"""Loading the Numba kernels, or finding out that they cannot run here."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from paged_llama.base.errors import first_line
from paged_llama.base.terminal import note, note_once


@contextmanager
def compiling() -> Iterator[None]:
    """Tell the user if Numba starts to compile, rather than finding its work on disk."""
    from numba.core import event

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            note_once("compiling the CPU kernels; this happens once, and takes up to half a minute")

        def on_end(self, _: object) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


@cache
def problem(dtype: torch.dtype = torch.float32) -> str | None:
    """Why the CPU kernels cannot run, or None once they are ready."""
    try:
        with compiling():
            from paged_llama.kernels.cpu import attention, matmul

            attention.compiled(dtype)
            matmul.PackedLinear(torch.zeros(64, 64, dtype=torch.bfloat16), dtype)
    except Exception as error:  # not installed, or no code for this processor, or switched off
        return f"Numba cannot run here ({first_line(error)})"
    return None


@cache
def ready(dtype: torch.dtype = torch.float32) -> bool:
    """Whether to use the CPU kernels. Says why not, once."""
    reason = problem(dtype)
    if reason:
        note(f"{reason}; using plain torch, which is slower")
    return reason is None
