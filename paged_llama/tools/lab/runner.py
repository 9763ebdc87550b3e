"""Runs the real model when a student runs their lab file, after grading the file's stages.

Every lab file ends by calling `main` or `kernel` with its `__name__`. Students keep their files
across releases, so the names and arguments of those two functions must never change.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from paged_llama import cli
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.cli.scripts import parse_script
from paged_llama.kernels import BACKENDS
from paged_llama.run import Run
from paged_llama.tools.lab.grader import Result, first_failure, grade
from paged_llama.tools.lab.shell import check_command
from paged_llama.tools.lab.stages import KERNEL, PAGED, Lab


def main(module: str) -> NoReturn:
    """Run the student's paged script. Until the sharing stages pass, it uses a plain BlockPool."""
    script = sys.modules[module]
    generate = script.generate
    with cli.guard():
        options = parse_script("paged")
        failure = _check_stages(PAGED)
        if failure is not None:
            if options.samples > 1:
                raise BadInput(f"--samples needs part 3, and {_reason(failure)}")
            note(f"running on the plain BlockPool, with no sharing, as {_reason(failure)}")
            generate = partial(_generate_without_sharing, script)
        if options.attention == "auto":
            note("using the fastest kernel; --attention torch runs your torch_attention")
    cli.main("paged", generate)


def kernel(module: str) -> NoReturn:
    """Run the original paged script, with the student's blockwise.py as its attention."""
    sys.argv.insert(1, "--attention=blockwise")
    with cli.guard():
        parse_script("paged")  # only validates the flags, so that a bad one is reported at once
        _check_stages(KERNEL)
    # Import the original script, not a llama3-paged.py in the student's folder, which may be blank.
    sys.path.insert(0, str(PAGED.source.parent))
    BACKENDS["blockwise"] = replace(BACKENDS["blockwise"], module=module)
    cli.main("paged")


def _check_stages(lab: Lab) -> Result | None:
    """Grade the running file. Raises BadInput if a stage that the model needs fails.

    Otherwise returns the first sharing stage that fails, or None if every stage passes.
    """
    path = Path(sys.argv[0])
    note("checking the stages first, which takes a few seconds")
    failure = first_failure(grade(path, lab))
    if failure is not None and not failure.stage.sharing:
        raise BadInput(f"the model cannot run, as {_reason(failure)}: {check_command(path, lab)}")
    return failure


def _reason(failure: Result) -> str:
    state = "is not written yet" if failure.unwritten else "fails"
    return f"stage {failure.number} ({failure.stage.name}) {state}"


def _generate_without_sharing(script: ModuleType, run: Run) -> Iterator[object]:
    """The script's `generate`, with a plain BlockPool in place of its BlockManager."""

    # In labs from early releases, `start` has no argument for the pool's class. So this stands in
    # for the scheduler's class, and replaces the pool that `start` passes to it.
    def make_scheduler(unused_manager: object, max_batch_tokens: int, max_running: int) -> object:
        pool = script.BlockPool(run.num_blocks, run.block_size)
        return script.Scheduler(pool, max_batch_tokens, max_running)

    cache = script.KVCache(run)
    scheduler = script.start(run, cache, make_scheduler)
    steps: Iterator[object] = script.decode(scheduler, cache.compute)
    return steps
