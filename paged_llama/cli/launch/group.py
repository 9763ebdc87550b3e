"""Connecting the workers with torch.distributed, and what they send each other.

`broadcast`, `gather` and `all_reduce` are collectives: every worker must call them, in the same
order, and each call waits for the others.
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
STDOUT = 1
STDERR = 2


class LostContact(ConnectionError):
    """Another worker has closed its connections."""


@contextmanager
def connected(place: Place, store_file: str | None = None) -> Iterator[None]:
    """Join the others. They exchange their addresses in `store_file`, or else through torchrun."""
    store = FileStore(store_file, place.world_size) if store_file else None
    # With NCCL for the sums, messages still go through gloo, which notices a dead worker.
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
        # NCCL would first wait for its collectives, which never end without their partner.
        if not place.uses_nccl:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def broadcast(message: Message | None = None) -> Message | None:
    """Worker 0 gives a message, and every worker gets it."""
    messages = [message]
    with _detecting_lost_contact():
        dist.broadcast_object_list(messages, src=0)
    return messages[0]


def gather(message: Message) -> list[Message]:
    """Every worker gives a message, and gets them all, by rank."""
    messages = [message] * dist.get_world_size()
    with _detecting_lost_contact():
        dist.all_gather_object(messages, message)
    return messages


def all_reduce(tensor: Tensor) -> None:
    """Every worker gives a tensor, which is overwritten with the sum of them all."""
    with _detecting_lost_contact():
        dist.all_reduce(tensor)


@contextmanager
def _detecting_lost_contact() -> Iterator[None]:
    """torch reports a closed connection with a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise LostContact("lost contact with a worker") from error


@contextmanager
def discarded(descriptor: int) -> Iterator[None]:
    """Unlike `contextlib.redirect_stdout`, this also holds for C++ code and for new processes."""
    original = os.dup(descriptor)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)
