"""Running `parallel` cheaply, and as a shell would. Importing torch is most of a process's cost."""

import multiprocessing
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import torch

from paged_llama.cli.launch import followers
from support import ROOT, Result


@contextmanager
def leading_in_this_process(start_method="forkserver"):
    """Let `command("parallel")` be worker 0. A fork server imports torch once for all followers."""
    preload = ["paged_llama.extras.parallel", "paged_llama.kernels.cpu.attention"]
    multiprocessing.set_forkserver_preload(preload)
    start = partial(torch.multiprocessing.start_processes, start_method=start_method)
    with (
        mock.patch.object(followers, "start_processes", start),
        mock.patch.object(torch, "set_num_threads"),
        mock.patch.object(torch, "get_num_threads", lambda: 1),
        mock.patch.dict(os.environ),
    ):
        yield
    assert not multiprocessing.active_children()


def eventually(condition):
    deadline = time.monotonic() + 200
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class ShellJob:
    """Two workers in a process group of their own, with `folder` for their temporary files."""

    def __init__(self, arguments, folder):
        self.leader = psutil.Popen(
            [sys.executable, "-m", "paged_llama", "parallel", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | {"TMPDIR": str(folder)},
            start_new_session=True,
        )
        self.follower = eventually(self.find_follower)
        self.children = self.leader.children()

    def find_follower(self):
        assert self.leader.poll() is None, self.leader.communicate()
        for child in self.leader.children():
            with suppress(psutil.NoSuchProcess):
                if "--multiprocessing-fork" in child.cmdline():
                    return child
        return None

    def wait_for_steps(self):
        """A step is a few dozen writes to sockets, and by now nothing else writes much."""
        before = self.leader.io_counters().write_count
        eventually(lambda: self.leader.io_counters().write_count > before + 1000)

    def result(self):
        out, err = self.leader.communicate(timeout=60)
        eventually(lambda: all(has_ended(child) for child in self.children))
        return Result(self.leader.returncode, out, err)

    def close(self):
        for process in self.leader, *self.children:
            with suppress(psutil.NoSuchProcess):
                process.kill()
