"""The two lessons beyond block tables: 8-bit pages and vAttention."""

from argparse import Namespace

from benchmarks import common
from paged_llama import paged
from paged_llama.base.units import format_size
from paged_llama.extras import int8, vattention
from paged_llama.run import Run


def compressed(args: Namespace) -> None:
    """int8 pages against float32, on 32 requests; both are fed the float32 run's tokens"""
    plain = common.workload(args, 32)
    small, answers = int8.adapt(plain), common.answers(common.finish(plain))
    seconds = common.medians(
        args.rounds,
        {
            "float32": lambda: common.finish(plain).stats.seconds,
            "int8": lambda: common.finish(small, int8.generate).stats.seconds,
        },
    )
    rows = []
    for name, run, kind in (("float32", plain, paged.KVCache), ("int8", small, int8.Int8Cache)):
        agreed, perplexity = common.follow(kind(run.again()), answers)
        room = f"{run.num_blocks * run.block_size:,} ({run.num_blocks / plain.num_blocks:.2f}x)"
        speed = f"{seconds['float32'] / seconds[name]:.2f}x"
        rows.append([name, room, speed, f"{agreed:.1%}", f"{perplexity:.4f}"])
    header = ["Pages", "Tokens in the budget", "Throughput", "Same next token", "Perplexity"]
    print(common.table(header, rows))


def _waste(run: Run, page: int) -> float:
    """The empty share of the committed pages, over every length that each request goes through."""
    each = run.kv_bytes_per_token // (2 * run.config.layers)
    used = [(len(r.prompt) + n) * each for r in run.requests for n in range(r.max_tokens)]
    return 1 - sum(used) / sum(-(-size // page) * page for size in used)


def virtual(args: Namespace) -> None:
    """vAttention against block tables with no prefix cache, on 49 requests"""
    run = common.workload(args, 49, prefix_cache=False)
    tables, pages = common.finish(run), common.finish(vattention.adapt(run), vattention.generate)
    held, extra = tables.stats.peak_held * run.kv_bytes_per_token, pages.stats.extra
    same = sum(a == b for a, b in zip(common.answers(tables), common.answers(pages), strict=True))
    sizes = map(format_size, (extra["reserved_bytes"], extra["committed_bytes"], held))
    row = [*sizes, f"{extra['committed_bytes'] / held:.2f}x", f"{same} of {len(run.requests)}"]
    print(common.table(["Reserved", "Committed", "Paged holds", "Ratio", "Same answers"], [row]))
    print(f"\nEmpty share of committed memory, measured: {pages.stats.fragmented_fraction:.1%}\n")
    rows = [[f"{kib:,} KiB", f"{_waste(run, kib * 1024):.1%}"] for kib in (4, 16, 64, 2048)]
    print(common.table(["Page size", "Empty share, calculated"], rows))


if __name__ == "__main__":
    common.run_parts(__doc__, compressed, virtual)
