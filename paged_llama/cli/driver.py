"""Running a script's loop to its end, and printing what came of it.

Each function here wraps the next, and the tools enter at whichever level they need:

    answer          the header, the loop, the printout, and the exit status
    drive           only the loop
    with_progress   its steps, under a progress bar
    timed_steps     its steps, on the clock
"""

import time
from collections.abc import Callable, Iterator

import torch
from tqdm import tqdm

from paged_llama import kernels
from paged_llama.base.errors import OutOfMemory, first_line
from paged_llama.cli import report, signals
from paged_llama.run import Run

# A script's `generate`. It allocates a cache, and returns a loop that yields after every step.
Generate = Callable[[Run], Iterator[object]]
PROGRESS_INTERVAL = 0.2  # seconds


def answer(run: Run, generate: Generate, progress: bool = True) -> int:
    """Answer the requests, print the results, and return the exit status.

    However the run ends, the answers that have finished are printed.
    """
    if not run.options.json:
        print(report.header(run), flush=True)
    try:
        drive(run, generate, progress)
    except BrokenPipeError:  # nobody is reading any more
        raise
    except BaseException as failure:  # Ctrl-C, no memory, or a mistake in an edited script
        _mark_unfinished(run, failure)
        if run.options.json or run.stats.steps:
            report.show(run)
        raise
    report.show(run)
    any_refused = any(request.error for request in run.requests)
    return 1 if any_refused else 0


def _mark_unfinished(run: Run, failure: BaseException) -> None:
    """Record why requests have no answer.

    In the JSON, every unfinished request gets the cause. The printout would be flooded, so there
    only a request that has some of its samples gets it.
    """
    cause = "interrupted" if isinstance(failure, KeyboardInterrupt) else first_line(failure)
    for request in run.requests:
        if request.finished or request.error:
            continue
        if run.options.json or request.outputs:
            request.error = cause


def drive(run: Run, generate: Generate, progress: bool = True) -> None:
    """Answer all the run's requests, and print no results."""
    steps = with_progress(run, generate) if progress else timed_steps(run, generate)
    for _ in steps:
        pass


def with_progress(run: Run, generate: Generate, name: str = "") -> Iterator[object]:
    """`timed_steps` under a progress bar, which appears only on a terminal, and only after 1 s."""
    layout = "{desc}{bar:30} {n}/{total} answered{postfix} [{elapsed}]"
    last_drawn = 0.0
    with tqdm(
        desc=f"{name} " if name else "",
        total=len(run.requests),
        bar_format=layout,
        delay=1,
        miniters=0,
        leave=False,
        disable=None,
    ) as bar:
        for step in timed_steps(run, generate):
            if not bar.disable and time.monotonic() - last_drawn > PROGRESS_INTERVAL:
                done = sum(1 for request in run.requests if request.finished or request.error)
                status = f"step {run.stats.steps}, {run.stats.running} running"
                bar.set_postfix_str(status, refresh=False)
                bar.update(done - bar.n)
                last_drawn = time.monotonic()
            yield step


def timed_steps(run: Run, generate: Generate) -> Iterator[object]:
    """The steps of generate(run). Their time, and not the caller's, goes into run.stats.seconds."""
    try:
        signals.raise_keyboard_interrupts()  # so that `answer` can print what has finished
        # The cache is allocated first, so that one too large is refused without a wait.
        steps = iter(generate(run))
        _load_weights(run)
        while True:
            signals.raise_keyboard_interrupts()  # in case a library has swallowed one
            began = time.perf_counter()
            try:
                with kernels.stepping():
                    step = next(steps)
            except StopIteration:
                return
            seconds = time.perf_counter() - began
            run.stats.seconds += seconds
            yield step
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(f"try a smaller --kv-memory ({first_line(error)})") from error


def _load_weights(run: Run) -> None:
    run.loader.load()
    if run.device.type == "cuda":
        from paged_llama.paged import forward  # which is the same in both scripts

        run.loader.warm_up(forward)  # CUDA's first calls are slow, and must not be timed
