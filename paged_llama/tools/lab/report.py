"""The text that tells a student how a check failed. worker.py calls `report`.

A report shows the calls that the check made, the state before and after the last call, what that
call printed, and either the expected and actual results or the exception.
"""

from paged_llama.tools.lab.case import Case, Mismatch
from paged_llama.tools.lab.student import UNWRITTEN, Stopped

FIRST_CALLS_SHOWN = 8
LAST_CALLS_SHOWN = 16
PRINTED_LINES_SHOWN = 12


def report(title: str, case: Case, error: BaseException) -> str:
    source_lines = case.student.source_lines(error)
    if isinstance(error, NotImplementedError) and source_lines:
        return f"{UNWRITTEN}: {source_lines[-1].function}, at line {source_lines[-1].line}"

    printed = case.student.printed().splitlines()[-PRINTED_LINES_SHOWN:]
    lines = [title]
    lines += _section("Calls:", _shortened(case.calls))
    lines += _states(case)
    lines += _section("What it printed last:", [line[:200] for line in printed])
    lines.append("")
    if isinstance(error, Mismatch):
        lines.append(f"Expected: {error.expected}")
        lines.append(f"Got:      {error.got}")
    else:
        lines.append(f"Stopped by {_describe(error)}")
        lines += [f"  {line}" for line in source_lines]
    return "\n".join(lines)


def _section(heading: str, lines: list[str]) -> list[str]:
    if not lines:
        return []
    return ["", heading, *(f"  {line}" for line in lines)]


def _shortened(calls: list[str]) -> list[str]:
    hidden = len(calls) - FIRST_CALLS_SHOWN - LAST_CALLS_SHOWN
    if hidden < 2:  # a note in place of a single call would save nothing
        return calls
    return [*calls[:FIRST_CALLS_SHOWN], f"... {hidden} more calls ...", *calls[-LAST_CALLS_SHOWN:]]


def _states(case: Case) -> list[str]:
    before = _section("Before the last call:", case.state_before)
    try:
        state_after = case.describe_state()
    except Exception:  # the student's code may have broken an attribute that is described
        return before
    if state_after == case.state_before:
        return _section("Before and after the last call:", state_after)
    return before + _section("After it:", state_after)


def _describe(error: BaseException) -> str:
    if isinstance(error, Stopped):
        return str(error)
    if isinstance(error, SystemExit):
        return "a call to exit"
    if isinstance(error, EOFError):
        return "a wait for input, which the checks never give"
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    one_line = " ".join(text.split())[:300]
    name = type(error).__name__
    return f"{name}: {one_line}" if one_line else name
