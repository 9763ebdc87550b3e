"""`simulate`'s clock: the roofline model, arrivals and latency."""

import statistics
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from support import command, outside_model, process
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import roofline
from paged_llama.model.config import read_config
from paged_llama.options import Options
from paged_llama.prompts.traces import poisson
from paged_llama.run import prepare
from paged_llama.tools import plots
from paged_llama.tools.simulate.contiguous import CONTIGUOUS, run_contiguous
from paged_llama.tools.simulate.meter import Meter
from paged_llama.tools.simulate.paging import PagedOptions, run_paged
from paged_llama.tools.simulate.roofline import Load, Roofline, pairs
from paged_llama.tools.simulate.shapes import BUILT_IN

A100 = Roofline(BUILT_IN["llama3-8b"], 2, 131_072, 1555e9, 312e12)


class SecondAToken:
    def seconds(self, load):
        return load.new_tokens


def test_decoding_is_bound_by_memory_and_prefill_by_arithmetic():
    # Llama 3 8B has 8.030e9 weights, of which 0.525e9 are the embedding and 0.525e9 the head.
    decode = (7.505e9 * 2 + 32_000 * 131_072) / 1555e9
    assert A100.seconds(Load(32, 32, 32_000, 32_000)) == pytest.approx(decode, rel=1e-3)
    prefill = 2 * (1000 * 6.980e9 + 0.525e9 + 500_500 * 2 * 32 * 4096) / 312e12
    assert A100.seconds(Load(1, 1000, 1000, pairs(0, 1000))) == pytest.approx(prefill, rel=1e-3)


@pytest.mark.slow
def test_the_operations_are_those_that_torch_counts_in_transformers(tiny):
    model = type(outside_model(tiny)).from_pretrained(tiny, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.zeros(1, 50, dtype=torch.long))
    ours = Roofline(read_config(Path(tiny)), 4, 512, bandwidth=1, peak=1)
    # It gives every token logits, and scores all pairs before it masks half of them.
    load = Load(sequences=50, new_tokens=50, cached_tokens=50, pairs=50 * 50)
    assert ours.arithmetic_seconds(load) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("policy", ["paged", "oracle"])
def test_latency_on_paper(policy):
    # A's prompt ends at 4, and its second token comes at 5. B arrived meanwhile, so the next step
    # computes 1 + 10 tokens and ends at 16. B's second comes at 17. C finds the machine idle.
    meter = Meter([(4, 3), (10, 2), (2, 1)], SecondAToken(), [0, 4.5, 100])
    if policy == "paged":
        run_paged(meter, 64, 4, PagedOptions())
    else:
        run_contiguous(meter, CONTIGUOUS[policy], 64, 32)
    assert (meter.first_token, meter.last_token) == ([4, 16, 102], [16, 17, 102])
    latency = meter.latency()
    assert (latency.ttft_p50, latency.longest_gap, latency.steps) == (4, 11, 5)
    assert latency.normalized_latency == pytest.approx((16 / 3 + 12.5 / 2 + 2 / 1) / 3)


def test_a_budget_bounds_the_stall_but_does_not_remove_it():
    meter = Meter([(1, 20), (30, 1)], SecondAToken(), [0, 2.5])
    run_paged(meter, 64, 4, PagedOptions(max_batch_tokens=8))
    assert meter.longest_gap == 8


def test_a_preempted_answers_wait_counts_as_a_gap():
    # The second has its fifth token at 24, and its sixth after 3 steps of the first and the 5
    # tokens that the prefix cache has not kept.
    meter = Meter([(8, 8)] * 2, SecondAToken())
    run_paged(meter, 24, 4, PagedOptions())
    assert meter.longest_gap == 3 + 5


def test_with_room_for_all_the_policies_take_the_same_time():
    lengths, arrivals = [(300 + 7 * n, 1 + n) for n in range(30)], poisson(30, 20, seed=0)
    paged = Meter(lengths, A100, arrivals)
    run_paged(paged, 10**5, 16, PagedOptions())
    naive = Meter(lengths, A100, arrivals)
    run_contiguous(naive, CONTIGUOUS["max"], 10**5, 1024)
    assert paged.last_token == naive.last_token


def test_arrivals_are_poisson():
    gaps = [b - a for a, b in pairwise(poisson(5000, 4, seed=1))]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)
    assert poisson(3, 4, seed=1) != poisson(3, 4, seed=2)


@pytest.mark.slow
def test_latency_climbs_past_the_highest_rate_in_the_table_and_the_plot(monkeypatch, tmp_path):
    # The pool holds 200 of these, so a burst of the usual 500 would hardly have to wait.
    trace = tmp_path / "trace.csv"
    trace.write_text("prompt_tokens,output_tokens\n20,40\n100,10\n60,20\n")
    figures = []
    monkeypatch.setattr(plots, "save", lambda figure, path: figures.append(figure))
    flags = "--lengths", trace, "--max-seq-len", 256, "--plot", tmp_path / "rates.png", "--json"
    result = command("simulate", "--rate", 40, 170, *flags).json

    (axes,) = figures[0].axes
    lines = iter(axes.lines)
    for name, usage in result["policies"].items():
        highest = usage["requests_per_second"]
        low, high = (timed["policies"][name]["normalized_latency"] for timed in result["rates"])
        assert 40 < highest < 170 and high > 5 * low
        assert list(next(lines).get_ydata()) == [1000 * low, 1000 * high]
        assert list(next(lines).get_xdata()) == [highest, highest]
        assert 1000 * high < axes.get_ylim()[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "printed", "drawn"),
    [
        ([], "Highest rate (modelled)", "Latency under each policy (modelled)"),
        (["--max-batch-tokens", 64, 999], "Paged, budget 999", "bounds the stall"),
    ],
)
def test_times_are_labelled_as_modelled(flags, printed, drawn, tmp_path):
    small = 30, "--kv-memory", "3GB", "--rate", 0.2
    out = command("simulate", *small, *flags, "--plot", tmp_path / "plot.svg").out
    assert printed in out and "Latency in ms (modelled)" in out and "1,555 GB/s" in out
    assert drawn in (tmp_path / "plot.svg").read_text()


def test_twice_the_machine_is_twice_as_fast():
    def rate(*flags):
        result = command("simulate", 10, "--kv-memory", "4GB", "--json", *flags).json
        return result["policies"]["paged"]["requests_per_second"]

    assert rate("--gpus", 2) == rate("--bandwidth", 3110, "--peak", 624) == 2 * rate()


@pytest.mark.slow
def test_the_benchmark_runs(tiny):
    result = process("-m", "benchmarks.roofline", "--model", tiny, "--requests", 2, "--rounds", 1)
    rows = [line.split(" | ") for line in result.out.splitlines()[4:]]
    assert len(rows) == 6, result.err
    assert all(float(row[4].replace(",", "")) > 0 for row in rows)


def test_the_benchmark_times_each_run_from_zero(tiny):
    run = prepare(Options(model=str(tiny), device="cpu", prompt=["hi"], max_new_tokens=2))
    assert len(list(roofline.timed_steps(run))) > 0
    assert run.stats.seconds == 0
