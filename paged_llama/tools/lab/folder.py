"""Clear errors for commands that are run inside a lab folder.

In a lab folder, `python -m paged_llama` imports the student's llama3-paged.py in place of the
original. That file may be unfinished, or may come from an earlier release, so it can lack a part
that a command needs. A "part" is a function, a function's argument or an attribute.
__main__.py runs every command inside `explain_missing_parts`.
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
COMMANDS_WITHOUT_SCRIPT = {"lab", "vattention"}

# Parts that a lesson needs and that even a finished lab may lack: arguments added in later
# releases, and optional helpers that the lesson overrides. `_parts` describes the notation.
LESSON_NEEDS = {
    "graphs": ["KVCache.compute(batch)"],
    "parallel": ["KVCache.compute(batch)"],
    "speculate": ["KVCache.compute(batch)"],
    "window": ["Scheduler.chunk", "BlockManager.share", "BlockManager.give_back"],
}


@contextmanager
def explain_missing_parts(args: argparse.Namespace) -> Iterator[None]:
    """Turn a command's failure on a student's incomplete llama3-paged.py into a BadInput.

    Before the command runs, this refuses a script that does not parse, has a required function
    unwritten, or lacks a part in LESSON_NEEDS. While the command runs, this catches two errors:

    - a NotImplementedError raised in the student's script, by a function that is still blank;
    - an AttributeError for a name that the original script defines and the student's does not.

    In place of a traceback, the user sees one line, such as "`compare` would run PATH in place of
    the original, and its BlockPool.allocate is not written yet. To use the original script, run the
    command from another folder". All other errors pass through unchanged. Outside a lab folder,
    and for commands that never import the script, this does nothing.
    """
    path = _students_script()
    if path is None or args.command in COMMANDS_WITHOUT_SCRIPT:
        yield
        return

    lesson = getattr(args, "lesson", None) or args.command  # `replay` can show a lesson
    problem = _problem_in_source(path, lesson)
    if problem is None:
        try:
            yield
            return
        except (NotImplementedError, AttributeError) as error:
            problem = _problem_from_error(error, path)
            if problem is None:
                raise
    raise BadInput(
        f"`{args.command}` would run {path} in place of the original, and {problem}. "
        "To use the original script, run the command from another folder"
    )


def _problem_in_source(path: Path, lesson: str) -> str | None:
    """Why the command cannot run on this script, judging by its source alone. None if it can."""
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


def _problem_from_error(error: NotImplementedError | AttributeError, path: Path) -> str | None:
    """Describe the missing part that caused `error`. None if the error has another cause."""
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
    """The functions that a student must write. Helpers are optional, and are left out."""
    contracts = [contract for stage in PAGED.stages for contract in stage.contracts]
    return [contract.function for contract in contracts if not contract.helper]


def _unwritten(source: bytes) -> set[str]:
    """The functions whose body is still a docstring and `raise NotImplementedError`."""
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
