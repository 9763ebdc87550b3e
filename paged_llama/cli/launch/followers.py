"""Starting workers 1 and up, the *followers*, on this machine with torch.multiprocessing.

The calling process becomes worker 0, the *leader*. It keeps the terminal and standard input, and
can print the finished answers even if a follower fails. torchrun is not the default launcher, as it
ends every worker once one has failed, and its TCP store listens on every network interface.

extras/parallel.py calls `started_followers`. watchdog.py handles a follower's failure.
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
    """A follower's arguments. They are pickled, so `work` cannot be a lambda or local function."""

    work: Callable[[Place], object]
    leader: Place
    threads: int  # for torch, in each worker
    folder: Path  # a temporary folder for the two kinds of file below

    @property
    def store_file(self) -> str:
        """The file through which torch.distributed exchanges the workers' addresses."""
        return str(self.folder / "store")

    def ready_file(self, rank: int) -> Path:
        """The file that a follower creates once it has started and is about to connect."""
        return self.folder / f"{rank}.ready"


@contextmanager
def started_followers(leader: Place, work: Callable[[Place], object]) -> Iterator[None]:
    """Start the followers, which each call `work(place)`, and connect to them.

    The followers are killed when the `with` block ends.
    """
    signals.raise_keyboard_interrupts()  # there will be processes and a folder to clean up
    _listen_on_loopback_only()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = Job(work, leader, torch.get_num_threads(), Path(folder))
        # The followers inherit the discarded output, so each note or error is printed only once.
        with discarded(STDOUT), discarded(STDERR):
            followers = start_processes(
                _follower_main, (job,), nprocs=leader.world_size - 1, join=False, daemon=True
            )
        with Watchdog(followers, leader, job.folder) as watchdog:
            _wait_until_ready(job, watchdog)
            with connected(leader, job.store_file):
                watchdog.leader_connected.set()
                yield


def _wait_until_ready(job: Job, watchdog: Watchdog) -> None:
    """Wait for the followers to start, which takes seconds.

    Connecting would wait for them too, but inside torch, where Ctrl-C has no effect.
    """
    for rank in range(1, job.leader.world_size):
        while not job.ready_file(rank).exists():
            watchdog.raise_if_failed()
            time.sleep(0.05)


def _listen_on_loopback_only() -> None:
    """Keep gloo and NCCL on 127.0.0.1. By default, other machines could reach their sockets."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"  # "=" means an exact name
            return
    raise OSError("the workers need a network interface with the address 127.0.0.1")


# ---- In a follower's process -------------------------------------------------------------------


def _follower_main(index: int, job: Job) -> None:
    """A follower's entry point. `index` counts the followers from 0."""
    leader_watcher = threading.Thread(target=_exit_with_leader, daemon=True)
    leader_watcher.start()
    torch.set_num_threads(job.threads)
    rank = index + 1
    workers = job.leader.world_size
    place = find_place(job.leader.device, rank, workers, local_rank=rank, local_size=workers)
    job.ready_file(rank).touch()
    with suppress(LostContact), connected(place, job.store_file):
        job.work(place)
    # Wait for the leader to kill this process. Since a healthy follower never exits by itself, the
    # watchdog knows that the first one to exit is the one that failed.
    leader_watcher.join()


def _exit_with_leader() -> None:
    """Exit when the leader's process ends, even after `kill -9`.

    torch does the same, but only on Linux, and not while a follower is still starting.
    """
    leader = multiprocessing.parent_process()
    assert leader
    leader.join()
    os._exit(1)
