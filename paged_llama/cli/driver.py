"""Runs a script's decoding loop to its end, and prints the results.

Each function below wraps the next. The scripts call `answer`, and the tools call whichever level
they need:

    answer          prints the header, runs the loop, prints the results, returns the exit status
    drive           runs the loop, and prints no results
    with_progress   yields the loop's steps, and draws a progress bar
    timed_steps     yields the loop's steps, and times them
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
    except BrokenPipeError:  # standard output is closed, so no results can be printed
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

    With --json, every unfinished request gets the cause as its error. That would flood the text
    printout, so without --json only requests with at least one finished sample get the cause.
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
        delay=1,  # seconds
        miniters=0,  # redraw even if no further request has finished
        leave=False,
        disable=None,  # None disables the bar unless standard error is a terminal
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
    """Load the weights, then yield the steps of generate(run), timed into run.stats.seconds."""
    try:
        signals.raise_keyboard_interrupts()  # so that `answer` can print what has finished
        # `generate` allocates the cache. It comes before the slow loading of the weights, so that
        # a cache that is too large is refused at once.
        steps = iter(generate(run))
        _load_weights(run)
        while True:
            signals.raise_keyboard_interrupts()  # in case a library has swallowed a Ctrl-C
            began = time.perf_counter()
            try:
                with kernels.stepping():  # no autograd, and one thread for each idle core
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
        from paged_llama.paged import forward  # both scripts have the same `forward`

        run.loader.warm_up(forward)  # CUDA's first calls are slow, and must not be timed
