"""Students' files for the lab's tests: stored ones, and blank ones with answers put in."""

import ast
import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest

from support import ROOT, Result

STORED = ROOT / "tests" / "labs"


def stored(version, state, name="llama3-paged.py"):
    return (STORED / f"version-{version}" / state / name).read_text("utf-8")


def functions(source):
    """Each function and method, under a name such as "BlockPool.release"."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            for method in node.body:
                if isinstance(method, ast.FunctionDef):
                    found[f"{node.name}.{method.name}"] = method
    return found


def fill_in(blank, solution, stages=7):
    """The blank file, with the solution's functions for the first so many stages."""
    lines = blank.split("\n")
    solution_lines = solution.split("\n")
    answers = functions(solution)
    for name, stub in reversed(functions(blank).items()):  # so that line numbers stay true
        stage = re.match(r"Stage (\d)\.", ast.get_docstring(stub) or "")
        if stage and int(stage[1]) <= stages:
            answer = answers[name]
            lines[stub.lineno - 1 : stub.end_lineno] = solution_lines[
                answer.lineno - 1 : answer.end_lineno
            ]
    return "\n".join(lines)


def run_file(path, *args):
    """`python PATH ARGS`, but in this process."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        mock.patch.object(sys, "argv", [str(path), *map(str, args)]),
        mock.patch.object(sys, "path", list(sys.path)),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        runpy.run_path(str(path), run_name="__main__")
    return Result(ended.value.code, out.getvalue(), err.getvalue())
