"""Unblocking the leader (worker 0) when a follower (any other worker) has frozen or died.

The leader waits for its followers inside torch's C++ code, where Python cannot handle Ctrl-C. So a
frozen follower makes the leader hang, and with NCCL a dead follower does too. torch's only remedy
is a timeout of many minutes. Instead, followers.py runs a `Watchdog`, whose thread:

    1. sleeps until a signal arrives or a follower exits;
    2. gives the leader GRACE_SECONDS to stop by itself;
    3. kills the followers, which makes the leader's blocked call fail.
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

GRACE_SECONDS = 2.0  # for the leader to stop by itself, before the thread intervenes
EXIT_SECONDS = 5.0  # for a failed follower to exit, after it has closed its connections


class Watchdog:
    """Watches the followers inside a `with` block, and kills them at its end."""

    def __init__(self, followers: ProcessContext, leader: Place, folder: Path) -> None:
        self.followers = followers
        self.leader = leader
        self.folder = folder  # the workers' temporary folder, for `exit_process` to delete
        self.failure: str | None = None  # a message: which follower has ended, and why
        self.failed = threading.Event()  # set once `failure` is filled in
        self.leader_connected = threading.Event()  # set by followers.py
        self.leader_done = threading.Event()  # set when the leader leaves the `with` block
        self.interrupted_leader = False  # whether `abort_nccl` has interrupted the main thread
        # With `set_wakeup_fd`, Python writes a signal's number to this socket immediately, even
        # while the main thread is blocked in C++ code.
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
        """Kill the followers. If one's failure caused `error`, raise an error that names it."""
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
        """Sleep until a signal comes or a follower ends. Intervene if the leader stays blocked."""
        # A process's sentinel becomes readable when the process exits.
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
        """Abort the NCCL collective that the leader is waiting for.

        An aborted all-reduce returns an incomplete sum, so the leader must raise an exception
        before it uses the result. After Ctrl-C, the pending signal raises that exception. After a
        follower's failure, a simulated signal does.
        """
        if self.failure:
            self.interrupted_leader = True
            _thread.interrupt_main(signal.SIGTERM)
        dist.distributed_c10d._abort_process_group()

    def exit_process(self) -> None:
        """Exit now, as gloo cannot be interrupted while it connects. No answers exist yet."""
        shutil.rmtree(self.folder, ignore_errors=True)
        if wait([self.signal_reader], timeout=0):
            signal_number = self.signal_reader.recv(1)[0]
            tell("interrupted")
            os._exit(128 + signal_number)  # the status that a shell reports for a signal
        tell(f"error: {self.failure}")
        os._exit(1)


def describe_failure(followers: ProcessContext) -> str:
    """Say which follower has ended, and why. A follower's rank is its `error_index` plus 1."""
    # torch's `join` ends the other followers, with a warning for each, and then raises an
    # exception that describes the first failure.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    try:
        followers.join(grace_period=0)
    except ProcessRaisedException as error:
        # torch leaves behind the temporary file in which it passed on the follower's traceback.
        Path(followers.error_files[error.error_index]).unlink(missing_ok=True)
        # The traceback's last line is "SomeError: the reason".
        last_line = error.msg.strip().splitlines()[-1]
        reason = last_line.split(": ", maxsplit=1)[-1]
        return f"worker {error.error_index + 1} stopped: {reason}"
    except ProcessExitedException as error:
        if error.exit_code < 0:
            return f"worker {error.error_index + 1} was killed by signal {-error.exit_code}"
        return f"worker {error.error_index + 1} stopped with status {error.exit_code}"
    return "a worker was interrupted"  # torch treats a KeyboardInterrupt as a clean exit
