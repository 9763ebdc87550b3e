"""Students' files for the lab's tests: stored ones, and blank ones with answers put in."""

import ast
import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest

from paged_llama.kernels import BACKENDS
from paged_llama.tools.lab import grader, worker
from paged_llama.tools.lab.blank import blank, functions
from support import ROOT, Result

STORED = ROOT / "tests" / "labs"


def stored(version, state, name="llama3-paged.py"):
    return (STORED / f"version-{version}" / state / name).read_text("utf-8")


def todays(lab):
    """The blank file that `lab` writes now."""
    return blank(lab.source.read_text("utf-8"), lab)


def fill_in(unsolved, solution, stages=7):
    """The blank file, with the solution's functions for the first so many stages."""
    lines = unsolved.split("\n")
    solution_lines = solution.split("\n")
    answers = functions(solution)
    for name, stub in reversed(functions(unsolved).items()):  # so that line numbers stay true
        stage = re.match(r"Stage (\d)\.", ast.get_docstring(stub) or "")
        if stage and int(stage[1]) <= stages:
            answer = answers[name]
            lines[stub.lineno - 1 : stub.end_lineno] = solution_lines[
                answer.lineno - 1 : answer.end_lineno
            ]
    return "\n".join(lines)


def grade_in_this_process(monkeypatch):
    """This saves starting Python, for tests that are not about the worker's process."""
    monkeypatch.setattr(grader, "_run_worker", lambda path, lab: messages(path, lab))


def messages(path, lab):
    return list(worker.messages(str(path), lab))


def run_file(path, *args):
    """`python PATH ARGS`, but in this process."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        mock.patch.object(sys, "argv", [str(path), *map(str, args)]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.dict(BACKENDS),  # the kernel lab puts its own file there
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        runpy.run_path(str(path), run_name="__main__")
    return Result(ended.value.code, out.getvalue(), err.getvalue())
