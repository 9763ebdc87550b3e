"""The `compare` command: what does paging gain, and what does it cost?

    python -m paged_llama compare 49 --include reserved tight

Several decoders (decoders.py) answer the same requests in the same memory. The flags choose one of
three experiments (experiments.py), whose results are printed as a table, as JSON or as a plot.

The naive decoder has room for only a few requests at once, so each step reads all the weights to
produce a handful of tokens. The paged decoder runs many more at once. Each of its steps takes
longer, but there are far fewer.
"""

import json
from argparse import Namespace

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.cli import flags, report
from paged_llama.cli.files import check_output
from paged_llama.cli.output import deliver
from paged_llama.cli.schedulers import load_scheduler
from paged_llama.kernels.backends import DEFAULT_BLOCK_SIZE
from paged_llama.options import default_prompts
from paged_llama.run import Run, prepare
from paged_llama.tools import plots
from paged_llama.tools.compare.decoders import make_decoders
from paged_llama.tools.compare.experiments import AllAtOnce, AtCounts, AtRates, Experiment


def main(args: Namespace) -> int:
    _check_flags(args)
    schedulers = [load_scheduler(name) for name in args.scheduler]
    options = flags.options_from(args, count=max(args.sweep) if args.sweep else None)
    run = prepare(options)
    if not options.json:
        print(report.header(run), flush=True)

    decoders = make_decoders(run, _decoder_names(args, options.prefix_cache), schedulers)
    for decoder in decoders.values():  # before any measuring, so that an error comes early
        decoder.warm_up()
    experiment = _experiment(args, run)
    try:
        experiment.measure(decoders)
    finally:  # however it ends, show the decoders that finished
        _show(args, run, experiment)
    return _report_refusals(experiment)


def _check_flags(args: Namespace) -> None:
    if args.sweep and args.count is not None:
        raise BadInput("give either N or --sweep, not both")
    for lesson in ("int8", "vattention"):
        if args.rate and lesson in args.include:
            raise BadInput(f"give either --rate or --include {lesson}, not both")
    check_output("--plot", args.plot, inputs=[args.prompts or default_prompts()])
    plots.check_path(args.plot)


def _decoder_names(args: Namespace, prefix_cache: bool) -> set[str]:
    """The experiment's own decoders, and those of --include."""
    if args.rate:
        names = {"reserved", "paged"}
    elif args.sweep:
        names = {"naive", "tight", "paged"}
    else:
        names = {"naive", "paged"}
    # A sweep is slow, so it includes `sharing` only as the baseline for a user's scheduler.
    if prefix_cache and (args.scheduler or not args.sweep):
        names.add("sharing")
    return names | set(args.include)


def _experiment(args: Namespace, run: Run) -> Experiment:
    if args.rate:
        return AtRates(run, args.rate)
    if args.sweep:
        return AtCounts(run, args.sweep)
    return AllAtOnce(run, args.brief)


def _show(args: Namespace, run: Run, experiment: Experiment) -> None:
    has_results = bool(experiment.results())
    if args.json:
        config = report.config_json(run) | {
            "kv_memory": run.kv_memory,
            "max_seq_len": run.max_seq_len,
            "block_size": run.block_size,
            "num_blocks": run.num_blocks,
        }
        deliver(json.dumps({"config": config, **experiment.as_json()}))
    elif has_results:
        deliver(experiment.as_text())
        if run.kernel.block_multiple > DEFAULT_BLOCK_SIZE:
            deliver(
                f"flash-attn takes no blocks under {run.kernel.block_multiple} tokens. "
                f"With --block-size {DEFAULT_BLOCK_SIZE}, paging wastes far less."
            )
        if args.scheduler and run.options.prefix_cache:
            deliver("A --scheduler has the prefix cache, so compare it with `sharing`.")
    if args.plot and has_results:
        plots.save(experiment.as_figure(), args.plot)


def _report_refusals(experiment: Experiment) -> int:
    """Say which requests any decoder refused, and return the exit status."""
    refused = {}
    for metrics in experiment.results():
        for number, error in enumerate(metrics["errors"], 1):
            if error:
                refused[number] = error
    for number, error in refused.items():
        note(f"request {number:,} is refused: {error}")
    return 1 if refused else 0
