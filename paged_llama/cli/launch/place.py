"""Which worker this process is, and which device it uses.

A `Place` holds both facts. extras/parallel.py gets one from `torchrun_place` if torchrun started
the workers, and otherwise from `leader_place`. followers.py calls `find_place` for the rest.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from paged_llama.base.errors import BadInput
from paged_llama.device import memory, pick_device

NCCL_BYTES = 10**9  # left free on each GPU for NCCL, the library that sums tensors across GPUs


@dataclass(frozen=True)
class Place:
    rank: int  # this worker's number, from 0
    world_size: int  # how many workers there are, on all machines
    device: str  # "cpu" or "cuda:N"
    workers_on_device: int  # how many workers share that device's memory

    @property
    def uses_nccl(self) -> bool:
        """Whether all-reduces go through NCCL. Windows has no NCCL, and uses gloo for GPUs too."""
        return self.device != "cpu" and self.world_size > 1 and dist.is_nccl_available()


def find_place(device: str, rank: int, world_size: int, local_rank: int, local_size: int) -> Place:
    """Choose a worker's device. `local_rank` is its number among `local_size` on this machine.

    Workers on the CPU share it. Otherwise, they take consecutive GPUs, starting at `device`.
    """
    named = pick_device(device, offset=local_rank)
    if named.type == "cpu":
        return Place(rank, world_size, "cpu", workers_on_device=local_size)
    first_gpu = named.index or 0
    gpus = torch.cuda.device_count()
    if first_gpu + local_size > gpus:
        raise BadInput(
            f"{local_size} workers need a GPU each from cuda:{first_gpu} on, and torch finds "
            f"{gpus}; --device cpu takes any number"
        )
    return Place(rank, world_size, f"cuda:{first_gpu + local_rank}", workers_on_device=1)


def leader_place(workers: int, device: str) -> Place:
    """Worker 0's place when it starts the others itself. Also divides the threads among them."""
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    return find_place(device, rank=0, world_size=workers, local_rank=0, local_size=workers)


def torchrun_place(workers: int | None, device: str) -> Place:
    """This process's place, from torchrun's environment variables. `workers` is --workers."""
    world_size = int(os.environ["WORLD_SIZE"])
    if workers is not None and workers != world_size:
        raise BadInput(f"--workers is {workers}, but torchrun has started {world_size}")
    return find_place(
        device,
        rank=int(os.environ["RANK"]),
        world_size=world_size,
        local_rank=int(os.environ["LOCAL_RANK"]),
        local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
    )


@contextmanager
def room_for_nccl(place: Place) -> Iterator[None]:
    """Occupy some GPU memory inside the `with` block, and free it afterwards.

    The KV cache is sized inside the block from the free memory, and so leaves this much for NCCL.
    """
    if not place.uses_nccl:
        yield
        return
    device = torch.device(place.device)
    free_bytes, _ = memory(device)
    held = torch.empty(min(NCCL_BYTES, free_bytes // 2), dtype=torch.uint8, device=device)
    yield
    del held
    torch.cuda.empty_cache()  # NCCL allocates from the driver, not from torch's cache
