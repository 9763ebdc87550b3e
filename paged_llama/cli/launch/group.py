"""Connecting the workers in a torch.distributed process group, and sending data between them.

`broadcast`, `gather` and `all_reduce` are collectives: every worker must call them, in the same
order, and each call waits for the other workers. extras/parallel.py is their caller.

torch has two back ends for collectives: gloo for CPUs, and NCCL for NVIDIA GPUs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]

from paged_llama.base.errors import first_line
from paged_llama.cli.launch.place import Place

Message = TypeVar("Message")
STDOUT = 1  # file descriptors, for `discarded`
STDERR = 2


class LostContact(ConnectionError):
    """Another worker has closed its connections."""


@contextmanager
def connected(place: Place, store_file: str | None = None) -> Iterator[None]:
    """Join the process group for the duration of the `with` block.

    The workers exchange their addresses through `store_file` or, if it is None, through torchrun.
    """
    store = FileStore(store_file, place.world_size) if store_file else None
    # NCCL carries only GPU tensors. Python objects still use gloo, which notices a dead worker.
    backend = "cpu:gloo,cuda:nccl" if place.uses_nccl else "gloo"
    try:
        with discarded(STDOUT):  # some releases of gloo print a greeting among our results
            dist.init_process_group(
                backend, store=store, world_size=place.world_size, rank=place.rank
            )
    except RuntimeError as error:
        raise ConnectionError(f"the workers could not connect ({first_line(error)})") from error
    try:
        yield
    except BaseException:
        # Destroying an NCCL group waits for its pending collectives. After an error, the other
        # workers may never finish those, so the call could hang.
        if not place.uses_nccl:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def broadcast(message: Message | None = None) -> Message | None:
    """Return worker 0's `message` on every worker. The other workers pass no argument."""
    messages = [message]
    with _detecting_lost_contact():
        dist.broadcast_object_list(messages, src=0)
    return messages[0]


def gather(message: Message) -> list[Message]:
    """Return every worker's `message` on every worker, in order of rank (an all-gather)."""
    messages = [message] * dist.get_world_size()
    with _detecting_lost_contact():
        dist.all_gather_object(messages, message)
    return messages


def all_reduce(tensor: Tensor) -> None:
    """Overwrite `tensor`, on every worker, with the sum of all the workers' tensors."""
    with _detecting_lost_contact():
        dist.all_reduce(tensor)


@contextmanager
def _detecting_lost_contact() -> Iterator[None]:
    """Raise LostContact for the plain RuntimeError with which torch reports a closed connection."""
    try:
        yield
    except RuntimeError as error:
        raise LostContact("lost contact with a worker") from error


@contextmanager
def discarded(descriptor: int) -> Iterator[None]:
    """Redirect a file descriptor to the null device for the duration of the `with` block.

    Unlike `contextlib.redirect_stdout`, this also silences C++ code and child processes.
    """
    original = os.dup(descriptor)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
