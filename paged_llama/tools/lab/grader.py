"""Grades a student's file in a separate process (worker.py).

If the student's code crashes, hangs or uses too much memory, only the worker ends, and the stage is
reported as failed. command.py and runner.py call `grade`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from paged_llama.cli import signals
from paged_llama.tools.lab.stages import PACKAGE, Lab, Stage
from paged_llama.tools.lab.student import SOURCE_LINES_SHOWN, UNWRITTEN, SourceLine

MAX_SECONDS = 60  # for one check, which takes well under a second
MAX_MEMORY = 2 * 10**9  # bytes, of which Python and torch take a few hundred million


@dataclass(frozen=True)
class Result:
    number: int  # of the stage, from 1
    stage: Stage
    message: str  # the report of the failure; empty if the stage passes

    @property
    def passed(self) -> bool:
        return not self.message

    @property
    def unwritten(self) -> bool:
        return self.message.startswith(UNWRITTEN)

    @property
    def verdict(self) -> str:
        if self.unwritten:
            return UNWRITTEN
        return "passed" if self.passed else "FAILED"


def first_failure(results: list[Result]) -> Result | None:
    for result in results:
        if not result.passed:
            return result
    return None


def grade(path: Path, lab: Lab) -> list[Result]:
    """A result for each of the lab's stages."""
    messages = _run_worker(path.absolute(), lab)
    last_checked = len(messages)
    while len(messages) < len(lab.stages):
        messages.append(f"not checked, as stage {last_checked} ended the checks")
    return [Result(index + 1, stage, messages[index]) for index, stage in enumerate(lab.stages)]


def _run_worker(path: Path, lab: Lab) -> list[str]:
    """A message for each stage that the worker began. worker.py describes the files it writes."""
    signals.raise_keyboard_interrupts()  # so that Ctrl-C stops the worker too
    worker = [sys.executable, "-m", f"{__package__}.worker"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with psutil.Popen(
            [*worker, str(path), lab.name, folder, str(MAX_SECONDS)],
            cwd=PACKAGE.parent,  # so that the worker imports this copy of the package
            env=os.environ | {"PYTHONBREAKPOINT": "0", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as process:
            out_of_memory = _wait_within_memory(process)

        stages = Path(folder, "stages")
        if not stages.exists():
            raise OSError(f"the checks could not start: try {' '.join(worker)}")
        messages = [json.loads(line) for line in stages.read_text().splitlines()]
        if len(messages) < len(lab.stages):
            stack = Path(folder, "stack").read_text(errors="replace")
            messages.append(_describe_early_end(path, stack, out_of_memory))
    return messages


def _wait_within_memory(process: psutil.Popen) -> bool:
    """Wait for the worker to end. Returns True if it had to be stopped for its use of memory."""
    processes: list[psutil.Process] = [process]
    try:
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is being measured
                # On Windows, `process` can be a launcher, and Python is its child.
                processes = [*process.children(), process]
                if sum(each.memory_info().rss for each in processes) > MAX_MEMORY:
                    return True
            time.sleep(0.02)
        return False
    finally:
        for each in processes:
            with suppress(psutil.Error):
                each.terminate()


def _describe_early_end(path: Path, stack: str, out_of_memory: bool) -> str:
    """The message for the stage in which the worker died.

    `stack` is faulthandler's dump, which lists the innermost call first.
    """
    if stack.startswith("Timeout"):
        cause = f"a call that did not return in {MAX_SECONDS} s"
    elif out_of_memory:
        cause = f"the limit of {MAX_MEMORY / 1e9:g} GB of memory"
    else:
        cause = "the end of Python's process"
    lines = ["running your code", "", f"Stopped by {cause}"]
    calls = re.findall(rf'{re.escape(path.name)}", line (\d+) in (\S+)', stack)
    for line, function in reversed(calls[:SOURCE_LINES_SHOWN]):
        lines.append(f"  {SourceLine(str(path), int(line), function)}")
    return "\n".join(lines)
