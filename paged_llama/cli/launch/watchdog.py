"""Ending worker 0's wait for a follower that has frozen or died.

Python handles Ctrl-C only between its own instructions, and worker 0 waits for the others inside
torch. So it cannot be interrupted while it waits for a frozen follower, and with NCCL it does not
notice a dead one either. torch's only remedy is a timeout of many minutes, so a thread watches.
"""

import _thread
import logging
import os
import shutil
import signal
import socket
import threading
from multiprocessing.connection import wait
from pathlib import Path
from types import TracebackType

import torch.distributed as dist
from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
)

from paged_llama.base.terminal import tell
from paged_llama.cli.launch.group import LostContact
from paged_llama.cli.launch.place import Place

GRACE_SECONDS = 2.0  # for worker 0 to end by itself, before the thread steps in
EXIT_SECONDS = 5.0  # for a failed follower to exit, after it has closed its connections


class Watchdog:
    """Watches the followers inside a `with` block, and kills them at its end."""

    def __init__(self, followers: ProcessContext, leader: Place, folder: Path) -> None:
        self.followers = followers
        self.leader = leader
        self.folder = folder  # the workers' temporary one
        self.failure: str | None = None  # which follower has ended, and why
        self.failed = threading.Event()
        self.leader_connected = threading.Event()
        self.leader_done = threading.Event()
        self.interrupted_leader = False
        # Python writes a signal's number to a socket at once, even if it cannot handle it yet.
        self.signal_reader, self.signal_writer = socket.socketpair()
        self.signal_writer.setblocking(False)
        self.thread = threading.Thread(target=self.watch, daemon=True)

    def __enter__(self) -> "Watchdog":
        self.earlier_wakeup_fd = signal.set_wakeup_fd(self.signal_writer.fileno())
        self.thread.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """If a follower's failure has caused the error, raise one that names it instead."""
        self.leader_done.set()
        try:
            if isinstance(error, LostContact) or self.interrupted_leader:
                self.failed.wait(EXIT_SECONDS)
                self.raise_if_failed()
        finally:
            signal.set_wakeup_fd(self.earlier_wakeup_fd)
            self.signal_writer.close()  # which wakes the thread
            self.kill_followers()
            self.thread.join()
            self.signal_reader.close()
            for process in self.followers.processes:
                process.join()

    def raise_if_failed(self) -> None:
        if self.failure:
            raise ConnectionError(self.failure)

    def kill_followers(self) -> None:
        for process in self.followers.processes:
            process.kill()

    # ---- In the thread -------------------------------------------------------------------------

    def watch(self) -> None:
        """Sleep until a signal comes or a follower ends. Step in if worker 0 does not react."""
        woken_by = wait([self.signal_reader, *self.followers.sentinels])
        if self.signal_reader not in woken_by:
            self.failure = describe_failure(self.followers)
            self.failed.set()
        if self.leader_done.wait(GRACE_SECONDS):
            return
        self.kill_followers()  # which closes their connections, and so ends a wait in gloo
        if not self.leader_connected.is_set():
            self.exit_process()
        if self.leader.uses_nccl:
            self.abort_nccl()

    def abort_nccl(self) -> None:
        """An aborted sum is unfinished, so worker 0 must raise an exception before it uses one."""
        if self.failure:  # otherwise the user's signal is waiting to raise one
            self.interrupted_leader = True
            _thread.interrupt_main(signal.SIGTERM)
        dist.distributed_c10d._abort_process_group()

    def exit_process(self) -> None:
        """Nothing can end gloo's wait to connect. There are no answers yet, so none is lost."""
        shutil.rmtree(self.folder, ignore_errors=True)
        if wait([self.signal_reader], timeout=0):
            signal_number = self.signal_reader.recv(1)[0]
            tell("interrupted")
            os._exit(128 + signal_number)
        tell(f"error: {self.failure}")
        os._exit(1)


def describe_failure(followers: ProcessContext) -> str:
    """Once a follower has ended, torch's `join` ends the rest and raises the first one's error."""
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it warns of each
    try:
        followers.join(grace_period=0)
    except ProcessRaisedException as error:
        # torch passes on the traceback, in a file. Its last line is "SomeError: the reason".
        Path(followers.error_files[error.error_index]).unlink(missing_ok=True)
        last_line = error.msg.strip().splitlines()[-1]
        reason = last_line.split(": ", maxsplit=1)[-1]
        return f"worker {error.error_index + 1} stopped: {reason}"
    except ProcessExitedException as error:
        if error.exit_code < 0:
            return f"worker {error.error_index + 1} was killed by signal {-error.exit_code}"
        return f"worker {error.error_index + 1} stopped with status {error.exit_code}"
    return "a worker was interrupted"  # which torch counts as a success
