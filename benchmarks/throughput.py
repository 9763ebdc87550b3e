"""Output tokens/s on a CPU: the paged script beside any other engines installed."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch

from benchmarks import common
from benchmarks.common import ROOT, Answers
from benchmarks.contenders import OURS, PEERS, Ours, Round, Worker
from paged_llama import kernels, paged
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note, tell
from paged_llama.base.units import counted
from paged_llama.cli import values
from paged_llama.cli.files import check_output
from paged_llama.model import hub
from paged_llama.run import Run

HERE = Path(__file__).parent
BASELINE = "baseline"
FAR_BEHIND = 5  # an engine so many times slower than the first gets only one round


@dataclass
class Contender:
    key: str
    label: str
    workers: dict[str, Worker]  # by setting
    rounds: list[Round] = field(default_factory=list)

    def measure(self) -> None:
        """The first round tries every setting, and later rounds only the best."""
        tried = {}
        for setting, worker in self.workers.items():
            try:
                tried[setting] = worker.measure()
            except BadInput as failure:  # a peer may crash, and the race goes on without it
                note(str(failure))
            else:
                tell(f"{tried[setting].seconds:7.2f} s  {self.label}  {setting}")
        best = min(tried, key=lambda setting: tried[setting].seconds, default=None)
        if best is not None:
            self.rounds.append(tried[best])
        for setting in self.workers.keys() - {best}:
            self.workers.pop(setting).close()

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    @property
    def seconds(self) -> list[float]:
        return [each.seconds for each in self.rounds]


@dataclass
class Race:
    """Some contenders, all of which answer the run's requests."""

    run: Run
    contenders: list[Contender]

    @property
    def tokens(self) -> int:
        return sum(request.max_tokens for request in self.run.requests)

    def rate(self, contender: Contender) -> float:
        return self.tokens / median(contender.seconds)


# ---- Setting up --------------------------------------------------------------------------------


def our_contender(key: str, ours: Ours, checkout: Path, run: Run, scratch: Path) -> Contender:
    prompts = scratch / "prompts.json"
    records = [{"prompt_token_ids": r.prompt, "max_tokens": r.max_tokens} for r in run.requests]
    prompts.write_text(json.dumps(records))
    options = {
        "count": len(run.requests),
        "prompts": str(prompts),
        "model": run.options.model,
        "device": "cpu",
        "ignore_eos": True,
        **ours.options,
    }
    file = scratch / f"{key}.json"
    file.write_text(json.dumps(options))
    environment = {
        "PYTHONPATH": str(checkout),
        # Left to itself, it would take the contender before it for a busy machine.
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        **ours.environment,
    }
    worker = Worker(ours.label, [sys.executable, HERE / "ours.py", file], environment)
    return Contender(key, ours.label, {"": worker})


def peer_contender(key: str, args: argparse.Namespace, run: Run, scratch: Path) -> Contender:
    job = {
        "model": str(hub.find_model(args.model)),
        "converted": str(args.converted),
        "threads": torch.get_num_threads(),
        "requests": [(request.prompt, request.max_tokens) for request in run.requests],
    }
    file = scratch / "job.json"
    file.write_text(json.dumps(job))
    peer = PEERS[key]
    settings = peer.for_a_batch if len(run.requests) > 1 else peer.for_one_request
    workers = {
        setting: Worker(peer.label, [args.python, HERE / "peers.py", key, setting, file], {})
        for setting in (settings[:1] if args.first_setting else settings)
    }
    return Contender(key, peer.label, workers)


def is_installed(package: str, python: str) -> bool:
    check = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([python, "-c", check]).returncode == 0


def contenders(args: argparse.Namespace, run: Run, scratch: Path) -> Iterator[Contender]:
    for key in args.only:
        if key in OURS:
            yield our_contender(key, OURS[key], ROOT, run, scratch)
        elif is_installed(PEERS[key].package, args.python):
            yield peer_contender(key, args, run, scratch)
        else:
            note(f"{PEERS[key].label} is left out: {args.python} lacks {PEERS[key].package}")
    if args.baseline:
        yield our_contender(BASELINE, Ours(BASELINE), args.baseline.resolve(), run, scratch)


# ---- Measuring ---------------------------------------------------------------------------------


def run_race(args: argparse.Namespace, count: int, scratch: Path) -> Race:
    """The contenders take turns, so that a machine whose speed drifts treats them alike."""
    run = common.workload(args, count)
    entries = list(contenders(args, run, scratch))
    with ExitStack() as stack:
        for contender in entries:
            stack.callback(contender.close)
            contender.measure()
        entries = [contender for contender in entries if contender.workers]
        if not entries:
            raise BadInput("no engine could run")
        limit = FAR_BEHIND * entries[0].seconds[0]
        for _ in range(args.rounds - 1):
            for contender in entries:
                if contender.seconds[0] <= limit:
                    contender.measure()
    return Race(run, entries)


@torch.inference_mode()
def agreement(run: Run, answers: Answers) -> float:
    """How often the run's model, fed these answers, would itself have chosen the next token."""
    agreed = 0
    for request, answer in zip(run.requests, answers, strict=True):
        ids = torch.tensor(request.prompt + answer[:-1])
        positions = torch.arange(len(ids))
        logits = paged.forward(
            run.model,
            ids,
            positions,
            positions[-len(answer) :],
            lambda layer, q, k, v: kernels.causal_attention(q, k, v),
        )
        agreed += int((logits.argmax(-1) == torch.tensor(answer)).sum())
    return agreed / sum(map(len, answers))


# ---- Reporting ---------------------------------------------------------------------------------


def print_speeds(race: Race) -> None:
    """The ratio is to the first contender: the median of the ratios within each round."""
    first = race.contenders[0]
    rows = []
    for contender in race.contenders:
        slowest = race.tokens / max(contender.seconds)
        fastest = race.tokens / min(contender.seconds)
        ratio = median(a / b for a, b in zip(first.seconds, contender.seconds, strict=False))
        rate = f"{race.rate(contender):.0f} ({slowest:.0f}-{fastest:.0f})"
        rows.append([contender.label, "".join(contender.workers), rate, f"{ratio:.2f}x"])
    requests = race.run.requests
    prompt_tokens = sum(len(request.prompt) for request in requests)
    sizes = f"{prompt_tokens:,} prompt tokens, {race.tokens:,} output tokens"
    print(f"\n{counted(len(requests), 'request')}: {sizes}\n")
    common.print_table(["Engine", "Best setting", "Tokens/s (range)", "Ratio"], rows)


def print_agreement(race: Race) -> None:
    """Against the exact model. One changed token changes the rest, hence the second figure."""
    measured = {contender.key: contender.rounds[0].answers for contender in race.contenders}
    exact = measured.get("float32") or common.answers(common.finish(race.run))
    rows = []
    for contender in race.contenders:
        answers = measured[contender.key]
        share = 1.0 if answers == exact else agreement(race.run, answers)
        rows.append([contender.label, common.how_many_equal(answers, exact), f"{share:.1%}"])
    print()
    common.print_table(["Engine", "Same answers", "Same next token"], rows)


def plot(races: list[Race], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    (panels,) = figure.subplots(1, len(races), squeeze=False)
    for axes, race in zip(panels, races, strict=True):
        shown = [contender for contender in race.contenders if contender.key != BASELINE]
        shown.sort(key=race.rate)
        bars = axes.barh(
            [contender.label for contender in shown],
            [race.rate(contender) for contender in shown],
            color=["#0072B2" if contender.key in OURS else "#BBBBBB" for contender in shown],
            edgecolor="#333333",
        )
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(xlabel="output tokens/s", title=counted(len(race.run.requests), "request"))
        axes.margins(x=0.12)
    figure.suptitle(common.machine(), fontsize="small")
    figure.savefig(path, dpi=90)


def parse_arguments() -> argparse.Namespace:
    parser = common.make_parser(__doc__)
    parser.add_argument("--requests", type=values.whole(), nargs="+", default=[32, 1], metavar="N")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*OURS, *PEERS],
        default=["float32", "int8", "bfloat16", "int8-bfloat16", *PEERS],
        metavar="ENGINE",
        help="ratios are to the first; any of %(choices)s",
    )
    parser.add_argument("--python", default=sys.executable, help="the one that has the peers")
    parser.add_argument(
        "--converted", type=Path, metavar="DIR", help="keep the peers' copies of this model here"
    )
    parser.add_argument(
        "--first-setting", action="store_true", help="try only the first of each peer's settings"
    )
    parser.add_argument("--no-agreement", action="store_true", help="measure only the speed")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="another checkout, to add")
    parser.add_argument("--plot", metavar="FILE.png")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with common.guard(), tempfile.TemporaryDirectory() as scratch:
        check_output("--plot", args.plot, inputs=[args.prompts])
        if args.baseline and not (args.baseline / "paged_llama").is_dir():
            raise BadInput(f"--baseline {args.baseline} is not a checkout of this project")
        args.converted = args.converted or Path(scratch)
        args.converted.mkdir(parents=True, exist_ok=True)
        print(common.machine())
        races = []
        for count in args.requests:
            races.append(run_race(args, count, Path(scratch)))
            print_speeds(races[-1])
        if args.plot:
            plot(races, args.plot)
        if not args.no_agreement:
            print_agreement(max(races, key=lambda race: race.tokens))


if __name__ == "__main__":
    main()
