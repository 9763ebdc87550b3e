"""The process in which a student's code runs. grader.py starts it.

    python -m paged_llama.tools.lab.worker FILE LAB FOLDER SECONDS

It adds a line to FOLDER/stages as each stage ends: the stage's message, as a JSON string. If it
crashes, is stopped, or spends over SECONDS in one check, FOLDER/stack says where it was.
"""

import faulthandler
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator

from paged_llama.tools.lab.case import Case, Check
from paged_llama.tools.lab.checks.table import CHECKS
from paged_llama.tools.lab.report import report
from paged_llama.tools.lab.stages import LABS, Lab
from paged_llama.tools.lab.student import StudentFile


def messages(path: str, lab: Lab, before_check: Callable[[], None] = lambda: None) -> Iterator[str]:
    """For each stage, the report of its first check that fails, or "" if all pass."""
    student = StudentFile(path)
    try:
        student.load()
    except BaseException as error:  # includes SystemExit and Stopped
        message = report("loading the file", Case(student), error)
        yield from [message] * len(lab.stages)
        return
    for checks in CHECKS[lab.name]:
        message = ""
        for check in checks:
            before_check()
            message = run_check(check, student)
            if message:
                break
        yield message


def run_check(check: Check, student: StudentFile) -> str:
    """Run a check with each seed. Returns the report of the shortest failure, or ""."""
    failures = []
    for seed in range(check.seeds):
        case = Case(student, seed)
        try:
            check.run(case)
        except BaseException as error:  # includes SystemExit and Stopped
            failures.append((len(case.calls), report(check.title, case, error)))
    if not failures:
        return ""
    _, shortest = min(failures)
    return shortest


def main(path: str, lab_name: str, folder: str, seconds: str) -> None:
    os.chdir(folder)  # so that any file that the student's code writes is thrown away
    sys.path.append(os.path.dirname(path))  # the student may have modules of their own
    with open("stack", "w") as stack, open("stages", "w") as stages:
        # StudentFile limits only the file's own loops. The timer ends a sleep or a library's loop.
        def restart_timer() -> None:
            faulthandler.dump_traceback_later(float(seconds), exit=True, file=stack)

        faulthandler.enable(stack)
        if sys.platform != "win32":  # the grader sends SIGTERM when too much memory is in use
            faulthandler.register(signal.SIGTERM, stack, chain=True)
        restart_timer()
        for message in messages(path, LABS[lab_name], restart_timer):
            print(json.dumps(message), file=stages, flush=True)
        os._exit(0)  # without waiting for any thread that the student's code has started


if __name__ == "__main__":
    main(*sys.argv[1:])
