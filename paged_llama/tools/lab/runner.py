"""The end of a student's file: run the real model on as much of it as passes."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from paged_llama import cli
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.cli import arguments
from paged_llama.kernels import BACKENDS
from paged_llama.run import Run
from paged_llama.tools.lab.command import check_command
from paged_llama.tools.lab.contracts import KERNEL, PAGED, UNWRITTEN, Lab
from paged_llama.tools.lab.grader import grade


def _without_sharing(script: ModuleType, run: Run) -> Iterator[object]:
    def scheduler(manager: object, *limits: int) -> Any:
        return script.Scheduler(script.BlockPool(run.num_blocks, run.block_size), *limits)

    cache = script.KVCache(run)
    steps: Iterator[object] = script.decode(script.start(run, cache, scheduler), cache.compute)
    return steps


def _first_failure(lab: Lab) -> str | None:
    """Why part 3 cannot run, if so. A failure before that is an error."""
    path = Path(sys.argv[0])
    note("checking the stages first, which takes a few seconds")
    for number, result in enumerate(grade(path, lab), 1):
        if not result.passed:
            state = f"is {UNWRITTEN}" if result.verdict == UNWRITTEN else "fails"
            why = f"stage {number} ({result.name}) {state}"
            if lab.stages[number - 1].part < 3:
                raise BadInput(f"the model cannot run, as {why}: {check_command(path, lab)}")
            return why
    return None


def main(module: str) -> NoReturn:
    generate = sys.modules[module].generate
    with cli.guard(at_once=True):
        options = arguments.parse_script("paged")
        if why := _first_failure(PAGED):
            if options.samples > 1:
                raise BadInput(f"--samples needs part 3, and {why}")
            note(f"running on the plain BlockPool, with no sharing, as {why}")
            generate = partial(_without_sharing, sys.modules[module])
        if options.attention == "auto":
            note("using the fastest kernel; --attention torch runs your torch_attention")
    cli.main("paged", generate)


def kernel(module: str) -> NoReturn:
    """The original script, with this file as its attention."""
    sys.argv.insert(1, "--attention=blockwise")
    with cli.guard(at_once=True):
        arguments.parse_script("paged")
        _first_failure(KERNEL)
    sys.path.insert(0, str(PAGED.source.parent))  # not the student's script, which may be blank
    BACKENDS["blockwise"] = replace(BACKENDS["blockwise"], module=module)
    cli.main("paged")
