"""The `replay` command: record a run, and write it as a web page that can be stepped through.

    python -m paged_llama replay

This file checks the flags and joins the parts: demo.py has the default requests, loops.py runs the
model, recorder.py records each step, and render.py puts the recording into the page.
"""

import argparse
from functools import partial

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.cli import driver
from paged_llama.cli.files import check_output, replacing
from paged_llama.cli.flags import options_from
from paged_llama.cli.schedulers import load_scheduler
from paged_llama.extras.flags import DEFAULT_DRAFT, DEFAULT_SINK_BLOCKS, DEFAULT_WINDOW_BLOCKS
from paged_llama.options import default_prompts
from paged_llama.run import prepare
from paged_llama.tools.observer import generate_observed
from paged_llama.tools.replay import demo, loops
from paged_llama.tools.replay.loops import ObservedGenerate, WindowSize
from paged_llama.tools.replay.recorder import Recorder
from paged_llama.tools.replay.render import render_page


def main(args: argparse.Namespace) -> int:
    check_lesson_flags(args)
    inputs = [args.prompts or default_prompts(), scheduler_file(args)]
    check_output("--out", args.out, inputs)
    generate = choose_loop(args)
    run = demo.prepare_demo(args) if is_demo(args) else prepare(options_from(args))
    recorder = Recorder(run.tokenizer)
    try:
        return driver.answer(run, partial(generate, on_step=recorder.on_step))
    finally:  # after Ctrl-C or a closed pipe, the page has the steps so far
        if recorder.frames:
            window = window_size(args) if args.lesson == "window" else None
            with replacing(args.out) as temporary_file:
                temporary_file.write_text(render_page(run, recorder, window), "utf-8")
            note(f"wrote {args.out}: open it in a browser")


def is_demo(args: argparse.Namespace) -> bool:
    """With no requests on the command line, we record the examples of demo.py."""
    return args.count is None and args.prompt is None and args.prompts is None


def check_lesson_flags(args: argparse.Namespace) -> None:
    """Refuse a lesson's flag without that lesson, as the flag would have no effect."""
    for flag, value, lesson in [
        ("--draft", args.draft, "speculate"),
        ("--window-blocks", args.window_blocks, "window"),
        ("--sink-blocks", args.sink_blocks, "window"),
    ]:
        if value is not None and args.lesson != lesson:
            raise BadInput(f"{flag} needs --lesson {lesson}")


def scheduler_file(args: argparse.Namespace) -> str | None:
    """The FILE.py of --scheduler, which the page must not overwrite."""
    return args.scheduler.rpartition(":")[0] if args.scheduler else None


def choose_loop(args: argparse.Namespace) -> ObservedGenerate:
    if args.scheduler is not None:
        return partial(loops.with_scheduler, scheduler_cls=load_scheduler(args.scheduler))
    if args.lesson == "speculate":
        draft = DEFAULT_DRAFT if args.draft is None else args.draft
        return partial(loops.with_speculation, draft=draft)
    if args.lesson == "window":
        return partial(loops.with_window, size=window_size(args))
    return generate_observed


def window_size(args: argparse.Namespace) -> WindowSize:
    default_blocks = demo.WINDOW_BLOCKS if is_demo(args) else DEFAULT_WINDOW_BLOCKS
    sinks = DEFAULT_SINK_BLOCKS if args.sink_blocks is None else args.sink_blocks
    return WindowSize(blocks=args.window_blocks or default_blocks, sinks=sinks)
