"""The two lessons beyond block tables: 8-bit pages and vAttention."""

import math
from argparse import Namespace
from functools import partial
from statistics import fmean

from torch import Tensor

from benchmarks import common
from paged_llama import paged
from paged_llama.base.units import format_size
from paged_llama.extras import int8, vattention
from paged_llama.run import Run


def follow(cache: paged.KVCache, answers: common.Answers) -> tuple[float, float]:
    """Feed a cache these answers. Returns how often it would have chosen alike, and perplexity."""
    given = dict(zip(cache.run.requests, answers, strict=True))
    agreed = []
    losses = []

    def compute(work: paged.Work) -> Tensor:
        logits = cache.compute(work)
        for row, (seq, count) in zip(logits, work, strict=True):
            if seq.num_computed + count == len(seq.tokens):
                token = given[seq.request][len(seq.tokens) - len(seq.request.prompt)]
                agreed.append(int(row.argmax()) == token)
                losses.append(-float(row.log_softmax(0)[token]))
                row[token] = row.max() + 1  # so that the scheduler chooses it
        return logits

    for _ in paged.decode(paged.start(cache.run, cache), compute):
        pass
    return fmean(agreed), math.exp(fmean(losses))


def compressed(args: Namespace) -> None:
    """int8 pages against float32, on 32 requests; both are fed the float32 run's tokens"""
    plain = common.workload(args, 32)
    small = int8.adapt(plain)
    answers = common.answers(common.finish(plain))
    timers = {
        "float32": partial(common.seconds_to_finish, plain),
        "int8": partial(common.seconds_to_finish, small, int8.generate),
    }
    seconds = common.medians(args.rounds, timers)
    rows = []
    for name, run, cache_cls in ("float32", plain, paged.KVCache), ("int8", small, int8.Int8Cache):
        agreed, perplexity = follow(cache_cls(run.again()), answers)
        room = f"{run.num_blocks * run.block_size:,} ({run.num_blocks / plain.num_blocks:.2f}x)"
        speed = f"{seconds['float32'] / seconds[name]:.2f}x"
        rows.append([name, room, speed, f"{agreed:.1%}", f"{perplexity:.4f}"])
    header = ["Pages", "Tokens in the budget", "Throughput", "Same next token", "Perplexity"]
    common.print_table(header, rows)


def empty_share(run: Run, page_bytes: int) -> float:
    """The empty share of the committed pages, over every length that each request goes through."""
    slot_bytes = run.kv_bytes_per_token // (2 * run.config.layers)  # one layer's key, or its value
    used = 0
    committed = 0
    for request in run.requests:
        for new in range(request.max_tokens):
            size = (len(request.prompt) + new) * slot_bytes
            used += size
            committed += math.ceil(size / page_bytes) * page_bytes
    return 1 - used / committed


def virtual(args: Namespace) -> None:
    """vAttention against block tables with no prefix cache, on 49 requests"""
    run = common.workload(args, 49, prefix_cache=False)
    with_tables = common.finish(run)
    with_pages = common.finish(vattention.adapt(run), vattention.generate)
    held = with_tables.stats.peak_held * run.kv_bytes_per_token
    committed = with_pages.stats.extra["committed_bytes"]
    cells = {
        "Reserved": format_size(with_pages.stats.extra["reserved_bytes"]),
        "Committed": format_size(committed),
        "Paged holds": format_size(held),
        "Ratio": f"{committed / held:.2f}x",
        "Same answers": common.how_many_equal(
            common.answers(with_tables), common.answers(with_pages)
        ),
    }
    common.print_table(list(cells), [cells.values()])
    measured = with_pages.stats.fragmented_fraction
    print(f"\nEmpty share of committed memory, measured: {measured:.1%}\n")
    rows = [[f"{kib:,} KiB", f"{empty_share(run, kib * 1024):.1%}"] for kib in (4, 16, 64, 2048)]
    common.print_table(["Page size", "Empty share, calculated"], rows)


if __name__ == "__main__":
    common.run_parts(common.make_parser(__doc__), compressed, virtual)
