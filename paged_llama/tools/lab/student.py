"""Loads and calls a student's code, with limits on its loops and on how much it prints.

worker.py loads a `StudentFile`, and each check calls into it through a `Case` (case.py). The limits
on time and memory are in grader.py.
"""

import ast
import io
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# For each loop. Unlike a limit in seconds, a count gives the same grade on a slow machine.
MAX_ITERATIONS = 10_000
MAX_PRINTED = 100_000  # bytes, in one call
SOURCE_LINES_SHOWN = 4  # how many of the student's lines a report shows for an error
UNWRITTEN = "not written yet"  # how the message of a stage that is still blank begins

T = TypeVar("T")


class Stopped(BaseException):
    """Ends a call that breaks a limit. A student's `except Exception` does not catch it."""


@dataclass(frozen=True)
class SourceLine:
    """A line of the student's file."""

    path: str
    line: int
    function: str = "<module>"

    def __str__(self) -> str:
        code = linecache.getline(self.path, self.line).strip()[:200]
        if self.function == "<module>":
            return f"line {self.line}: {code}"
        return f"line {self.line}, in {self.function}: {code}"


class StudentFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.namespace: dict[str, Any] = {}  # the file's globals, once it is loaded
        self._output = _LimitedOutput()

    def load(self) -> None:
        """Run the file as a module, with a limit on each of its loops."""
        source = Path(self.path).read_bytes()
        if b"\0" in source[:8]:  # in UTF-16, every ASCII character has a zero byte
            raise Stopped("the file's encoding: Python cannot read UTF-16, so save it as UTF-8")
        tree = _LimitLoops().visit(ast.parse(source, self.path))
        code = compile(ast.fix_missing_locations(tree), self.path, "exec")

        module = ModuleType("student")
        sys.modules["student"] = module  # @dataclass looks for a class's module there
        self.namespace = vars(module)
        self.namespace.update(__file__=self.path, __limited__=_limited)
        self.call(lambda: exec(code, self.namespace))

    def call(self, function: Callable[[], T]) -> T:
        """Call something that runs the student's code, and keep what it prints."""
        self._output.clear()
        stream = io.TextIOWrapper(self._output, "utf-8", "replace", write_through=True)
        with redirect_stdout(stream), redirect_stderr(stream):
            return function()

    def printed(self) -> str:
        """What the latest call printed."""
        return self._output.getvalue().decode(errors="replace")

    def source_lines(self, error: BaseException) -> list[SourceLine]:
        """The student's lines that led to an error, with the innermost last."""
        if isinstance(error, SyntaxError) and error.filename == self.path:
            return [SourceLine(self.path, error.lineno or 1)]
        source_lines = [
            SourceLine(self.path, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_code.co_filename == self.path
        ]
        return source_lines[-SOURCE_LINES_SHOWN:]


class _LimitedOutput(io.BytesIO):
    """A buffer for stdout and stderr that raises Stopped when it is full."""

    def clear(self) -> None:
        self.seek(0)
        self.truncate()

    def write(self, data: "ReadableBuffer") -> int:
        if self.tell() + len(memoryview(data)) > MAX_PRINTED:
            raise Stopped(f"one call printed over {MAX_PRINTED:,} bytes")
        return super().write(data)

    def close(self) -> None:
        """Stay open. A TextIOWrapper closes its buffer when it is garbage-collected."""


def _limited(items: Iterable[object] = repeat(None)) -> Iterator[object]:
    """Yield the items, and raise Stopped at the limit. With no argument, it serves as a counter."""
    for iteration, item in enumerate(items):
        if iteration == MAX_ITERATIONS:
            raise Stopped(f"an endless loop, it seems: it went round {MAX_ITERATIONS:,} times")
        yield item


class _LimitLoops(ast.NodeTransformer):
    """Rewrites each loop so that it counts its iterations with `_limited`.

    sys.settrace would be slower, and before Python 3.12 it never sees `while True: pass`.
    """

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        """`for x in items` becomes `for x in __limited__(items)`."""
        self.generic_visit(node)
        call = ast.Call(ast.Name("__limited__", ast.Load()), [node.iter], [])
        node.iter = ast.copy_location(call, node.iter)
        return node

    visit_comprehension = visit_For

    def visit_While(self, node: ast.While) -> list[ast.AST]:
        """Create a counter before the loop, and advance it at the top of the loop's body."""
        self.generic_visit(node)
        counter = f"__iterations_{node.lineno}__"
        added = ast.parse(f"{counter} = __limited__(); {counter}.__next__()")
        for part in ast.walk(added):  # so that an error points at the student's `while` line
            ast.copy_location(part, node.test)
        start, advance = added.body
        node.body.insert(0, advance)
        return [start, node]
