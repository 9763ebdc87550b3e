"""As many threads as there are idle cores.

Threads meet some 150 times a step, and spin while they wait. So one that has lost its core to
another program holds up all the others, and two threads can be ten times slower than one.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

PERIOD = 0.15  # seconds between measurements; the system counts processor time in hundredths
# A core counts as idle if others use less than this share of it. A busy program gets a half.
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
        """Processor time so far that was ours, nobody's, or a background job's, which gives way."""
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
    """Use this around a step. A count that the user has set is left alone."""
    count = _default if _user_chose_the_count() else _load.idle_cores()
    if count >= _default:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(_default)
