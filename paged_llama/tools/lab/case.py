"""The framework for the lab's checks, which are in checks/.

A check is a function that takes a `Case`. It calls the student's code with `case.do`, and raises
`Mismatch` if a result is wrong. worker.py runs the checks, and report.py describes a failure.
"""

import random
import reprlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from paged_llama.tools.lab.student import StudentFile

if TYPE_CHECKING:  # the student's class has the same attributes as the script's
    from paged_llama.paged import Sequence


class Mismatch(Exception):
    """The student's code ran, and did something other than its contract says."""

    def __init__(self, expected: object, got: object) -> None:
        self.expected = expected
        self.got = got


def expect(condition: object, expected: object, got: object) -> None:
    """Raise Mismatch unless `condition` holds. The report prints `expected` and `got`."""
    if not condition:
        raise Mismatch(expected, got)


class Case:
    """One run of a check. It keeps a transcript, from which a failure is reported."""

    def __init__(self, student: StudentFile, seed: int = 0) -> None:
        self.student = student
        self.random = random.Random(seed)
        self.namespace = dict(student.namespace)  # the globals of the code given to `do`
        self.sequences: dict[str, Sequence] = {}  # by the names that the transcript gives them
        self.calls: list[str] = []  # the transcript
        # A check may replace this function. Its lines show the state (of a pool, say) in a report.
        self.describe_state: Callable[[], list[str]] = lambda: []
        self.state_before: list[str] = []  # describe_state() from before the latest call
        # A check may replace this context manager, which is entered around each call.
        self.around_calls: AbstractContextManager[object] = nullcontext()
        self._repr = _ShortRepr(self.sequences)

    def do(self, code: str) -> Any:
        """Run an expression, or an assignment of one, and return its value.

        A call is given as source text, so that the transcript shows exactly what was run.
        """
        self.state_before = self.describe_state()
        self.calls.append(f">>> {code}")
        target, _, expression = code.rpartition(" = ")
        with self.around_calls:
            value = self.student.call(lambda: eval(expression, self.namespace))
        if target:
            self.namespace["_"] = value
            exec(f"{target} = _", self.namespace)
        # Show the value of an expression, or of `work = scheduler.schedule()`. Other assignments
        # create objects, which describe_state shows.
        if value is not None and target in ("", "work"):
            self.calls[-1] += f"  ->  {self.show(value)}"
        return value

    def comment(self, text: str) -> None:
        self.calls.append(f"# {text}")

    def override(self, class_name: str, **methods: Callable[..., object]) -> None:
        """For this case's later calls, replace the student's class by a subclass with `methods`."""
        self.namespace[class_name] = type(class_name, (self.namespace[class_name],), methods)

    def expect_equal(self, what: str, got: object, expected: object) -> None:
        if got != expected:
            raise Mismatch(f"{what} to be {self.show(expected)}", self.show(got))

    def show(self, value: object) -> str:
        """A value as a report shows it: shortened, and with sequences under their names."""
        return self._repr.repr(value)


class _ShortRepr(reprlib.Repr):
    """Like `repr`, with long values cut short. reprlib calls repr_X for a value of a class X."""

    def __init__(self, sequences: dict[str, "Sequence"]) -> None:
        super().__init__()
        self.sequences = sequences
        self.maxlist = 40
        self.maxtuple = 40
        self.maxdict = 40
        self.maxother = 40

    def repr_Sequence(self, seq: object, level: int) -> str:
        for name, known in self.sequences.items():
            if known is seq:
                return name
        return "a new Sequence"

    def repr_Tensor(self, tensor: Tensor, level: int) -> str:
        return f"a tensor of shape {tuple(tensor.shape)}"


@dataclass(frozen=True)
class Check:
    """A function that raises an exception if the student's code is wrong."""

    run: Callable[[Case], None]
    seeds: int = 1  # how many times it runs, each time with another `case.random`

    @property
    def title(self) -> str:
        """The first line of the function's docstring, worded to follow "Stage 2, "."""
        line = (self.run.__doc__ or self.run.__name__).splitlines()[0]
        return line[0].lower() + line[1:].removesuffix(".")
