"""Chooses a run's attention kernel from the table in backends.py. `run.prepare` calls `choose`."""

import importlib
import importlib.util

import torch

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note
from paged_llama.kernels import cpu, trial
from paged_llama.kernels.backends import BACKENDS
from paged_llama.kernels.trial import HeadShape


def choose(
    asked: str, device: torch.device, dtype: torch.dtype, block_size: int | None, shape: HeadShape
) -> str:
    """Resolve --attention to a name in BACKENDS. A kernel that was asked for is never replaced."""
    if asked == "auto":
        return _first_that_works(device, dtype, block_size, shape)
    problem = _find_problem(asked, device, dtype, block_size, shape)
    if problem:
        raise BadInput(f"--attention {asked}: {problem}", field="attention")
    return asked


def _first_that_works(
    device: torch.device, dtype: torch.dtype, block_size: int | None, shape: HeadShape
) -> str:
    """The first usable kernel for this device. A note says why any preferred kernel was skipped."""
    if device.type == "cpu" and dtype != torch.float16 and not cpu.ready(dtype):
        return "torch"  # `ready` has printed the note
    problems: list[str] = []
    for name in _candidates(device):
        backend = BACKENDS[name]
        problem = backend.check_hardware(device, dtype)
        if not problem:
            problem = _find_problem(name, device, dtype, block_size, shape)
        if not problem:
            if problems:
                note(f"using {backend.title} attention: {'; '.join(problems)}")
            return name
        if problem not in problems:  # the two flash-attn kernels often fail for the same reason
            problems.append(problem)
    note(f"using plain torch attention, which is slower: {'; '.join(problems)}")
    return "torch"


def _candidates(device: torch.device) -> list[str]:
    """The kernels for this kind of device, best first."""
    names = [name for name, backend in BACKENDS.items() if backend.device == device.type]
    # The flash-attn package is seldom installed, so its absence gets no note.
    if "flash" in names and not importlib.util.find_spec(BACKENDS["flash"].module):
        names.remove("flash")
    return names


def _find_problem(
    name: str, device: torch.device, dtype: torch.dtype, block_size: int | None, shape: HeadShape
) -> str | None:
    """Why this kernel cannot be used, or None if it can. The cheap checks come first."""
    backend = BACKENDS[name]
    problem = backend.check(device, dtype)
    if problem:
        return problem
    if block_size and block_size % backend.block_multiple != 0:
        wanted = f"a --block-size that is a multiple of {backend.block_multiple}"
        return f"{backend.title} needs {wanted}, not {block_size:,}"
    try:
        importlib.import_module(backend.module)
    except Exception as error:  # a build for another torch version can raise any exception
        return f"{backend.title} cannot be imported ({first_line(error)})"
    if backend.device == "cuda" and device.type == "cuda":
        return _find_problem_on_gpu(name, device, dtype, shape)
    return None


def _find_problem_on_gpu(
    name: str, device: torch.device, dtype: torch.dtype, shape: HeadShape
) -> str | None:
    """Check the head size, then run the kernel on test data and compare it with plain torch."""
    backend = BACKENDS[name]
    sizes = backend.head_sizes
    if sizes and shape.head_dim not in sizes:
        wanted = f"{sizes[0]}, {sizes[1]} ... {sizes[-1]}"
        return f"{backend.title} needs a head size of {wanted}, not {shape.head_dim}"
    try:
        passed = trial.passes(name, shape, device, dtype)
    except Exception as error:
        cause = error.__cause__ or error  # attention.py wraps the kernel's error in a BadInput
        return f"{backend.title} cannot run here ({first_line(cause)})"
    if not passed:
        return f"{backend.title} disagrees with plain attention in a trial"
    return None
