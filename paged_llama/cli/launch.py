"""Starting a command's processes and joining them with torch.distributed.

Under torchrun they are there already. Otherwise this process is rank 0, and starts the others as
copies of its own command. They meet through a file, listen on loopback only, and never outlive it.
"""

import _thread
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from select import select

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from paged_llama.base.errors import BadInput, first_line
from paged_llama.base.terminal import tell
from paged_llama.cli import signals
from paged_llama.model import machine

_FOLDER, _PARENT = "PAGED_LLAMA_WORKERS", "PAGED_LLAMA_PARENT"  # in a copy's environment
_PLACE = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
NCCL = "cpu:gloo,cuda:nccl"  # messages stay on gloo, which notices a death
NCCL_BYTES = 10**9  # held while the cache is budgeted, and then left for NCCL's buffers
_LOST = "lost contact with a worker"


@contextmanager
def talking() -> Iterator[None]:
    """Around a collective, as torch reports a closed connection with a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(_LOST) from error


class Group(ExitStack):
    """This process's place among the workers. Leaving it ends any that it has started."""

    def __init__(self, workers: int | None, device: str) -> None:
        super().__init__()
        self.launched = dist.is_torchelastic_launched() or _FOLDER in os.environ
        self.rank, self.world, index, here = 0, workers or 2, 0, workers or 2
        if self.launched:
            self.rank, self.world, index, here = (int(os.environ[name]) for name in _PLACE)
        if workers not in (None, self.world):
            raise BadInput(f"--workers is {workers}, but torchrun has started {self.world}")
        # Workers on one machine take a GPU each, or else divide its memory and its cores.
        first = machine.pick_device(device, offset=index)
        self.device, self.backend, self.sharers = "cpu", "gloo", here
        if first.type == "cuda":
            start = first.index or 0
            if start + here > (gpus := torch.cuda.device_count()):
                found = f"torch finds {gpus}; --device cpu takes any number"
                raise BadInput(f"{here} workers need a GPU each from cuda:{start} on, and {found}")
            self.device, self.sharers = f"cuda:{start + index}", 1
            if self.world > 1 and dist.is_nccl_available():  # Windows has none
                self.backend, own = NCCL, torch.device(self.device)
                size = min(NCCL_BYTES, machine.memory(own)[0] // 2)
                self._held: object = torch.empty(size, dtype=torch.uint8, device=own)
        if self.launched:  # at once, so that from here on the others notice if this one fails
            self._join(os.environ.get(_FOLDER))
        else:
            torch.set_num_threads(max(1, torch.get_num_threads() // here))

    def start(self) -> None:
        """Start the other workers, unless they are there, and wait for them."""
        self._held = None
        torch.cuda.empty_cache()
        if self.launched:
            return
        signals.unwind()  # from here on there is something to clean up
        _keep_to_loopback()
        folder = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._folder, self._gave_up = Path(folder), False
        self._copies: list[subprocess.Popen[bytes]] = []
        alarm, bell = socket.socketpair()  # a signal rings it, even while Python cannot handle one
        self.enter_context(bell).setblocking(False)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell.fileno()))
        threading.Thread(target=self._watch, args=[alarm], daemon=True).start()
        self.push(self._end_copies)
        self._copies.extend(map(self._start_copy, range(1, self.world)))
        self._wait_until(lambda: len(list(self._folder.glob("*.ready"))) == self.world - 1)
        self._join(folder)

    def _join(self, folder: str | None) -> None:
        size, store = self.world, None  # torchrun's
        if folder:  # a TCPStore would listen on every interface
            store = FileStore(os.path.join(folder, "store"), size)
        if folder and self.rank > 0:
            threading.Thread(target=_end_with_parent, daemon=True).start()
            Path(folder, f"{self.rank}.ready").touch()
        output = os.dup(1)  # some releases of gloo greet on standard output, which is for results
        try:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), 1)
            dist.init_process_group(self.backend, store=store, world_size=size, rank=self.rank)
        except RuntimeError as error:
            raise ConnectionError(f"the workers could not connect ({first_line(error)})") from error
        finally:
            os.dup2(output, 1)
            os.close(output)
        self.push(self._leave)

    def _leave(self, failure: object, *_: object) -> None:
        if not (failure and self.backend == NCCL):  # which would wait; at exit, torch aborts it
            dist.destroy_process_group()

    def _start_copy(self, rank: int) -> "subprocess.Popen[bytes]":
        """Its messages go to a file, so that a failure is told only once."""
        settings = {"OMP_NUM_THREADS": torch.get_num_threads(), _PARENT: os.getpid()}
        settings.update(zip(_PLACE, [rank, self.world] * 2, strict=True))
        env = os.environ | {name: str(value) for name, value in settings.items()}
        env[_FOLDER] = str(self._folder)
        line = [sys.executable, "-m", "paged_llama", *sys.argv[1:]]
        with (self._folder / f"{rank}.log").open("wb") as log:
            return subprocess.Popen(line, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _wait_until(self, done: Callable[[], bool]) -> None:
        """Unlike torch's own waiting, this notices Ctrl-C, and a copy that has failed."""
        while not done():
            for rank, copy in enumerate(self._copies, 1):
                if not (status := copy.poll()):
                    continue
                if status < 0:
                    raise ConnectionError(f"worker {rank} was killed by signal {-status}")
                said = (self._folder / f"{rank}.log").read_text(errors="replace").strip()
                if _LOST not in said:  # or else it only followed another
                    reason = said.rpartition("\n")[2].removeprefix("error: ")
                    raise ConnectionError(f"worker {rank} stopped: {reason or status}")
            time.sleep(0.05)

    def _watch(self, alarm: socket.socket) -> None:
        """End torch's wait for a frozen copy once a signal has come, and NCCL's for a dead one."""
        with alarm:
            while not (rung := select([alarm], [], [], 0.2)[0]):
                working = self.backend == NCCL and dist.is_initialized()
                if working and any(copy.poll() for copy in self._copies):
                    break
            time.sleep(2)  # for the usual way out
            if not self._copies:
                return
            if rung:
                for copy in self._copies:
                    copy.kill()
                if not dist.is_initialized():  # while they meet, gloo does not notice even that
                    shutil.rmtree(self._folder, ignore_errors=True)
                    tell("interrupted")
                    os._exit(128 + alarm.recv(1)[0])
            else:
                self._gave_up = True
                _thread.interrupt_main(signal.SIGTERM)  # so that no unfinished sum is used
            if self.backend == NCCL:
                dist.distributed_c10d._abort_process_group()

    def _end_copies(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if str(error) == _LOST or self._gave_up:  # find out who, and why
                deadline = time.monotonic() + 5  # its sockets close before it ends
                self._wait_until(lambda: time.monotonic() > deadline)
        finally:
            while self._copies:
                with self._copies.pop() as copy:  # which waits for its end
                    copy.kill()


def _keep_to_loopback() -> None:
    interfaces = psutil.net_if_addrs().items()
    names = [name for name, has in interfaces if any(a.address == "127.0.0.1" for a in has)]
    if not names:
        raise OSError("the workers need a network interface with the address 127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME=names[0], NCCL_SOCKET_IFNAME=f"={names[0]}")


def _end_with_parent() -> None:
    """Even after `kill -9`. Waiting on a pipe instead would hang imports on Windows."""
    with suppress(psutil.Error):
        parent = psutil.Process(int(os.environ[_PARENT]))
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
