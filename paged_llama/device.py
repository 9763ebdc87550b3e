"""Resolves --device and --dtype for `run.prepare`, and measures free memory for budget.py."""

import re
import sys
import warnings
from pathlib import Path

import psutil
import torch

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import note

CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def pick_device(name: str, offset: int = 0) -> torch.device:
    """Resolve --device, and make the chosen GPU the current one.

    A tensor-parallel worker passes an `offset`: with cuda:2 and offset 1, it uses only GPU 3.
    """
    if name == "auto":
        name = _best_device()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise BadInput(f"--device must be cpu, cuda or cuda:N, not {name!r}", field="device")
    device = torch.device(name)
    if device.type == "cuda":
        index = (device.index or 0) + offset
        problem = _gpu_problem(index)
        if problem:
            raise BadInput(f"--device {name}: {problem}", field="device")
        torch.cuda.set_device(index)  # kernels are launched on the current GPU
    return device


def _best_device() -> str:
    """Return "cuda" if the first GPU works, else "cpu". A note explains an unusable GPU."""
    gpus, driver_problem = _count_gpus()
    problem = _architecture_problem(0) if gpus else driver_problem
    if problem:
        note(f"using the CPU, as {problem}")
    return "cuda" if gpus and not problem else "cpu"


def _gpu_problem(index: int) -> str | None:
    """Why this GPU cannot be used, or None if it can."""
    gpus, driver_problem = _count_gpus()
    if index < gpus:
        return _architecture_problem(index)
    found = f"only {gpus} CUDA GPU(s)" if gpus else "no CUDA GPU"
    return driver_problem or f"torch {torch.__version__} finds {found}"


def _count_gpus() -> tuple[int, str | None]:
    """The number of GPUs that torch finds and, if it finds none, the reason that it warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus or not caught:
        return gpus, None
    problem = first_line(Warning(caught[0].message))
    if "too old" in problem:
        problem = (
            f"the NVIDIA driver is too old for CUDA {torch.version.cuda}, which this torch "
            "is built for: update the driver, or install a torch for an earlier CUDA"
        )
    return 0, problem


def _architecture_problem(index: int) -> str | None:
    """Why this build of torch has no kernels for this GPU, or None if it has them.

    torch reports such a GPU as available, and fails only when the first kernel is launched.
    """
    if not torch.version.cuda:  # a build for AMD's GPUs names its targets in another way
        return None
    targets = torch.cuda.get_arch_list()  # such as ["sm_80", "compute_90"]; 80 is version 8.0
    built_for = re.findall(r"(sm|compute)_(\d+)", " ".join(targets))
    if not built_for:
        return None
    major, minor = torch.cuda.get_device_capability(index)
    for kind, digits in built_for:
        # Machine code (sm) runs within its major version. PTX (compute) runs on any later GPU.
        is_old_enough = int(digits) <= 10 * major + minor
        is_same_major = int(digits) // 10 == major
        if is_old_enough and (kind == "compute" or is_same_major):
            return None
    return (
        f"torch {torch.__version__} has no code for this GPU (sm_{major}{minor}), "
        f"only for {', '.join(targets)}"
    )


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve --dtype. GPUs before Ampere (compute capability 8) have no bfloat16."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that this process could allocate now, and the device's total bytes."""
    if device.type == "cuda":
        # torch caches freed memory. Only the part that it can return to the driver counts as free.
        # The rest lies in gaps between live tensors, where a large KV cache would not fit.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)

    system = psutil.virtual_memory()
    if sys.platform == "darwin":
        # macOS compresses or swaps other programs to make room. Only wired memory cannot move.
        return system.total - system.wired, system.total
    try:  # a container may be allowed less than its host has
        allowed = int(CONTAINER_MEMORY_LIMIT.read_text())
    except (OSError, ValueError):
        return system.available, system.total
    not_yet_used = allowed - psutil.Process().memory_info().rss
    return min(system.available, not_yet_used), min(system.total, allowed)
