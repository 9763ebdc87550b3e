"""Running other commands inside a lab folder.

There, `python -m paged_llama` imports the student's llama3-paged.py in place of the original. That
file may be unfinished, or may have been written by an earlier release. A command that needs
something which it lacks gets one message, where it would have ended in a traceback.
"""

import argparse
import ast
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.tools.lab.blank import functions
from paged_llama.tools.lab.stages import PAGED

# These commands never import the paged script.
INDEPENDENT = {"lab", "vattention"}

# What a lesson needs beyond a finished lab: parts that the first labs did not have, and helpers
# that it overrides, which a student may have done without.
LESSON_NEEDS = {
    "graphs": ["KVCache.compute(batch)"],
    "parallel": ["KVCache.compute(batch)"],
    "speculate": ["KVCache.compute(batch)"],
    "window": ["Scheduler.chunk", "BlockManager.share", "BlockManager.give_back"],
}


@contextmanager
def explain_missing_parts(args: argparse.Namespace) -> Iterator[None]:
    """Run a command in this context. Outside a lab folder, it does nothing."""
    path = _students_script()
    if path is None or args.command in INDEPENDENT:
        yield
        return

    lesson = getattr(args, "lesson", None) or args.command  # `replay` can show a lesson
    problem = _problem_beforehand(path, lesson)
    if problem is None:
        try:
            yield
            return
        except (NotImplementedError, AttributeError) as error:
            problem = _problem_behind(error, path)
            if problem is None:
                raise
    raise BadInput(
        f"`{args.command}` would run {path} in place of the original, and {problem}. "
        "To use the original script, run the command from another folder"
    )


def _problem_beforehand(path: Path, lesson: str) -> str | None:
    """What the script lacks that the command is sure to need, if anything."""
    source = path.read_bytes()
    try:
        parts = _parts(source)
    except (SyntaxError, ValueError) as error:
        return f"Python cannot read that file: {error}"
    lesson_needs = LESSON_NEEDS.get(lesson, [])
    for name in lesson_needs:
        if name not in parts:
            return f"it has no {name}, which today's lab has and the {lesson} lesson needs"
    unwritten = _unwritten(source)
    for name in _required_functions() + lesson_needs:
        if name in unwritten:
            return f"its {name} is not written yet"
    return None


def _problem_behind(error: NotImplementedError | AttributeError, path: Path) -> str | None:
    """The missing part that caused an error. Any other fault keeps its traceback."""
    if isinstance(error, NotImplementedError):
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        if Path(innermost.filename) == path:
            return f"its {innermost.name} is not written yet"
        return None
    missing = _parts(PAGED.source.read_bytes()) - _parts(path.read_bytes())
    for name in sorted(missing):
        if name.split(".")[-1] == error.name:
            return f"it has no {name}"
    return None


def _students_script() -> Path | None:
    """The file that an import of the paged script would find, unless that is the original."""
    spec = PathFinder.find_spec(PAGED.source.stem)
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin)
    return None if path.resolve() == PAGED.source.resolve() else path


def _required_functions() -> list[str]:
    """Those that a student must write. Helpers are optional."""
    contracts = [contract for stage in PAGED.stages for contract in stage.contracts]
    return [contract.function for contract in contracts if not contract.helper]


def _unwritten(source: bytes) -> set[str]:
    """The functions that still hold only their contract and its `raise`."""
    return {
        name
        for name, function in functions(source).items()
        if [ast.unparse(line) for line in function.body[1:]] == ["raise NotImplementedError"]
    }


def _parts(source: bytes) -> set[str]:
    """A script's functions ("translate"), arguments ("start(run)") and attributes ("Batch.ids")."""
    parts = set()
    for name, function in functions(source).items():
        parts.add(name)
        parts.update(f"{name}({argument.arg})" for argument in function.args.args)
        if name.endswith(".__init__"):
            class_name = name.removesuffix(".__init__")
            for node in ast.walk(function):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    parts.add(f"{class_name}.{node.attr}")
    return parts
