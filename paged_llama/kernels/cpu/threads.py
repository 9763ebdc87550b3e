"""Limits torch to as many threads as there are idle cores. See `fitted`.

The threads wait for each other some 150 times a step, and spin while they wait. A thread that has
lost its core to another program holds up the rest, so two threads can be ten times slower than one.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

PERIOD = 0.15  # seconds between measurements; the system counts processor time in hundredths
# A core counts as idle if other programs use less than this share of it. A busy program that
# competes with one of our threads gets half.
TOLERATED = 0.35


class Load:
    """How many cores other programs have left idle lately, of those that we may use."""

    def __init__(self) -> None:
        process = psutil.Process()
        if hasattr(process, "cpu_affinity"):
            self.cores = process.cpu_affinity()
        else:  # macOS
            self.cores = list(range(psutil.cpu_count() or 1))
        self.idle = len(self.cores)
        self.measured_at = time.monotonic()
        self.spare = self._spare_seconds()

    def _spare_seconds(self) -> float:
        """CPU time so far that was available to us: our own, idle, or used at low priority."""
        seconds = time.process_time()
        for core, times in enumerate(psutil.cpu_times(percpu=True)):
            if core in self.cores:
                seconds += sum(getattr(times, kind, 0.0) for kind in ("idle", "iowait", "nice"))
        return seconds

    def idle_cores(self) -> int:
        now = time.monotonic()
        if now - self.measured_at > PERIOD:
            spare = self._spare_seconds()
            spare_cores = (spare - self.spare) / (now - self.measured_at)
            self.idle = max(1, int(spare_cores + TOLERATED))
            self.spare = spare
            self.measured_at = now
        return self.idle


_load = Load()
_default = torch.get_num_threads()


def _user_chose_the_count() -> bool:
    by_variable = "OMP_NUM_THREADS" in os.environ or "MKL_NUM_THREADS" in os.environ
    return by_variable or torch.get_num_threads() != _default


@contextmanager
def fitted() -> Iterator[None]:
    """Use no more threads than idle cores inside this block, unless the user has set the count."""
    count = _default if _user_chose_the_count() else _load.idle_cores()
    if count >= _default:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(_default)
