"""Starting the other workers on this machine, with torch.multiprocessing.

This process stays worker 0, the leader. So it keeps the terminal and its standard input, and can
print the finished answers whatever becomes of the followers. torchrun cannot do that: it ends every
worker once one has failed, and its store listens on every network interface.
"""

import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch.multiprocessing.spawn import start_processes

from paged_llama.cli import signals
from paged_llama.cli.launch.group import STDERR, STDOUT, LostContact, connected, discarded
from paged_llama.cli.launch.place import Place, find_place
from paged_llama.cli.launch.watchdog import Watchdog


@dataclass
class Job:
    """What a follower is given. It is pickled, so `work` cannot be a lambda or a local function."""

    work: Callable[[Place], object]
    leader: Place
    threads: int
    folder: Path  # a temporary one, in which the workers find each other

    @property
    def store_file(self) -> str:
        return str(self.folder / "store")

    def ready_file(self, rank: int) -> Path:
        return self.folder / f"{rank}.ready"


@contextmanager
def started_followers(leader: Place, work: Callable[[Place], object]) -> Iterator[None]:
    """Start workers 1 and up on `work(place)`, and connect to them. They end with the block."""
    signals.raise_keyboard_interrupts()  # there will be processes and a folder to clean up
    _listen_on_loopback_only()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = Job(work, leader, torch.get_num_threads(), Path(folder))
        # The followers print nothing, so that the user reads each note and each error once.
        with discarded(STDOUT), discarded(STDERR):
            followers = start_processes(
                _follow, (job,), nprocs=leader.world_size - 1, join=False, daemon=True
            )
        with Watchdog(followers, leader, job.folder) as watchdog:
            _wait_until_ready(job, watchdog)
            with connected(leader, job.store_file):
                watchdog.leader_connected.set()
                yield


def _wait_until_ready(job: Job, watchdog: Watchdog) -> None:
    """A follower takes seconds to start. Ctrl-C can end this wait, but not the one in torch."""
    for rank in range(1, job.leader.world_size):
        while not job.ready_file(rank).exists():
            watchdog.raise_if_failed()
            time.sleep(0.05)


def _listen_on_loopback_only() -> None:
    """By default, gloo and NCCL listen on an address that other machines can reach."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"  # with "=", it is not a prefix
            return
    raise OSError("the workers need a network interface with the address 127.0.0.1")


# ---- In a follower's process -------------------------------------------------------------------


def _follow(index: int, job: Job) -> None:
    leader_gone = threading.Thread(target=_exit_with_leader, daemon=True)
    leader_gone.start()
    torch.set_num_threads(job.threads)
    rank = index + 1
    workers = job.leader.world_size
    place = find_place(job.leader.device, rank, workers, local_rank=rank, local_size=workers)
    job.ready_file(rank).touch()
    with suppress(LostContact), connected(place, job.store_file):
        job.work(place)
    # Wait to be ended. Then a follower that exits by itself is always the one that has failed.
    leader_gone.join()


def _exit_with_leader() -> None:
    """Also after `kill -9`. torch sees to that only on Linux, and not while a follower starts."""
    leader = multiprocessing.parent_process()
    assert leader
    leader.join()
    os._exit(1)
