import itertools
import sys
import weakref

import numpy as np
import pytest
from support import assert_one_message, command, greedy, tokens

from paged_llama import paged
from paged_llama.tools.compare import command as compare
from paged_llama.tools.compare import figures, rates, traces

PROMPTS = [tokens(length) for length in (20, 5, 33, 12, 7)]
NEW = [6, 2, 4, 9, 3]
TWO_ROWS = ("--max-seq-len", 128, "--kv-memory", 2 * 128 * 512)


def test_the_same_requests_in_the_same_memory(decode, tiny):
    result = decode("compare", PROMPTS, NEW, *TWO_ROWS)
    naive, pool, sharing = result.json["decoders"].values()
    expected = [greedy(tiny, prompt, count) for prompt, count in zip(PROMPTS, NEW, strict=True)]
    for decoder in (naive, pool, sharing):
        assert decoder["trace"]["token_ids"] == expected
        assert (decoder["same_as_naive"], decoder["output_tokens"]) == (5, sum(NEW))
        assert decoder["tokens_per_second"] == sum(NEW) / decoder["generate_seconds"]

    # Three waves. In each, a step for every prompt and then the rest of the longest answer.
    trace = naive["trace"]
    waves = [1, 2, 2, 1, 1, 1, 1], [1, 2, 2, 2, 2, 1, 1, 1, 1, 1], [1, 1, 1]
    assert trace["batch"] == [size for wave in waves for size in wave]
    assert trace["held_bytes"] == [256 * 512] * 17 + [128 * 512] * 3
    assert trace["first_token_seconds"] == [trace["seconds"][step] for step in (0, 1, 7, 8, 17)]

    trace = pool["trace"]
    assert trace["batch"] == [5, 5, 4, 3, 2, 2, 1, 1, 1]
    assert (trace["held_bytes"][0], trace["used_bytes"][0]) == (8 * 16 * 512, 77 * 512)
    assert trace["first_token_seconds"] == trace["seconds"][:1] * 5


def test_the_other_lessons_get_the_same_budget(decode):
    included = ["int8", "vattention"] if sys.platform == "linux" else ["int8"]
    decoders = decode("compare", PROMPTS, NEW, *TWO_ROWS, "--include", *included).json["decoders"]
    assert list(decoders) == ["naive", "paged", "sharing", *included]
    for decoder in decoders.values():
        assert decoder["output_tokens"] == sum(NEW)
        assert 0 < decoder["peak_held_bytes"] <= TWO_ROWS[-1]
    assert decoders["int8"]["mean_used_bytes"] < decoders["paged"]["mean_used_bytes"] / 2


@pytest.mark.skipif(sys.platform != "linux", reason="vattention needs Linux")
def test_vattention_running_out_leaves_the_other_columns(decode):
    flags = ["--include", "vattention", "int8"]
    result = decode("compare", [tokens(100, seed) for seed in range(3)], 2, *TWO_ROWS, *flags)
    assert_one_message(result, 1, "out of memory: vattention")
    assert list(result.json["decoders"]) == ["naive", "paged", "sharing", "int8"]


def test_answers_that_differ_are_counted(decode, monkeypatch):
    monkeypatch.setattr(paged, "rope", lambda x, cos, sin: x)
    decoders = decode("compare", PROMPTS, NEW, *TWO_ROWS).json["decoders"]
    assert decoders["paged"]["same_as_naive"] < decoders["naive"]["same_as_naive"]


def test_a_pool_is_gone_before_the_next_is_made(decode, monkeypatch):
    pools, make = [], paged.KVCache.__init__

    def watched(cache, run):
        assert not any(pool() for pool in pools)
        make(cache, run)
        pools.append(weakref.ref(cache))

    monkeypatch.setattr(paged.KVCache, "__init__", watched)
    assert decode("compare", PROMPTS, NEW, *TWO_ROWS).status == 0
    assert len(pools) == 4  # a warm-up and a run, of paged and of sharing


def test_the_table_and_the_figure(tiny, tmp_path, monkeypatch):
    drawn, draw = [], figures.all_at_once
    monkeypatch.setattr(figures, "all_at_once", lambda *a: drawn.append(draw(*a)) or drawn[0])
    flags = ["--model", tiny, "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", 3]
    result = command("compare", 3, *flags, *TWO_ROWS, "--plot", tmp_path / "plot.png")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert {"naive paged sharing", "Requests at once, peak 2 3 3"} <= set(lines)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    for axes in drawn[0].axes:
        assert axes.get_xlabel() and axes.get_ylabel()
        assert len({line.get_linestyle() for line in axes.lines}) == 3 or len(axes.patches) == 3


@pytest.mark.parametrize("others", [[], PROMPTS[:1]])
def test_a_refused_request_leaves_the_others_answered(decode, tmp_path, others):
    result = decode("compare", [tokens(200), *others], 2, *TWO_ROWS, "--plot", tmp_path / "a.png")
    assert result.status == 1
    assert "request 1 is refused" in result.err
    for decoder in result.json["decoders"].values():
        assert decoder["answered"] == len(others)
        assert "too long" in decoder["errors"][0]


def test_ctrl_c_prints_the_decoders_that_finished(decode, monkeypatch):
    def record(name, *rest, real=traces.record):
        if name == "paged":
            raise KeyboardInterrupt
        return real(name, *rest)

    monkeypatch.setattr(traces, "record", record)
    result = decode("compare", PROMPTS, NEW, *TWO_ROWS)
    assert (result.status, list(result.json["decoders"])) == (130, ["naive"])


@pytest.mark.parametrize("flags", [[], ["--rate", 1]])
def test_a_budget_with_no_room_for_one_row(decode, flags):
    result = decode("compare", PROMPTS, NEW, "--kv-memory", "100kB", *flags)
    assert_one_message(result, 1, "0 requests fit")


def test_bad_options_are_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "prepare", None)
    assert_one_message(command("compare", "--plot", tmp_path / "plot"), 2, ".png")
    assert_one_message(command("compare", "--include", "beam"), 2, "beam", "int8", "vattention")
    for rate in ("0", "-1", "nan", "inf", "fast"):
        assert_one_message(command("compare", "--rate", 1, rate), 2, "--rate")
    assert_one_message(command("compare", "--rate", 1, "--include", "int8"), 2, "not both")
    assert_one_message(command("compare", 3, "--sweep", 1, 2), 2, "not both")
    assert_one_message(command("compare", "--sweep", 2, "--rate", 1), 2, "--sweep", "--rate")
    assert_one_message(command("compare", "--sweep", 0), 2, "--sweep")


# ---- Reservations, and the sweep ---------------------------------------------------------------


@pytest.fixture
def saved(monkeypatch):
    """The figures that a command would have saved."""
    drawn = []
    monkeypatch.setattr(compare.plots, "save", lambda figure, path: drawn.append(figure))
    return drawn


def test_each_column_changes_one_thing(decode, tiny):
    """The pool has 16 blocks. Tight reservations take 4, 2, 5, 6 and 2, so the last two wait."""
    limits = [30, 20, 40, 80, 20]
    flags = *TWO_ROWS, "--include", "tight", "reserved"
    decoders = decode("compare", PROMPTS, limits, *flags).json["decoders"]
    assert list(decoders) == ["naive", "reserved", "tight", "paged", "sharing"]
    assert all(decoder["same_as_naive"] == 5 for decoder in decoders.values())
    first_step = {name: each["trace"]["held_bytes"][0] // 512 for name, each in decoders.items()}
    assert first_step == {"naive": 256, "reserved": 256, "tight": 176, "paged": 128, "sharing": 128}
    assert [each["trace"]["batch"][0] for each in decoders.values()] == [1, 2, 3, 5, 5]
    assert decoders["reserved"]["steps"] < decoders["naive"]["steps"]
    assert decoders["tight"]["trace"]["used_bytes"][0] == (20 + 5 + 33) * 512
    assert decoders["reserved"]["preemptions"] == decoders["tight"]["preemptions"] == 0


def test_a_tight_reservation_larger_than_the_pool_runs_alone(decode):
    flags = "--num-blocks", 3, "--max-seq-len", 48, "--include", "tight"
    tight = decode("compare", [tokens(8), tokens(9)], 99, *flags).json["decoders"]["tight"]
    assert (tight["answered"], tight["peak_running"]) == (2, 1)


@pytest.mark.parametrize("flags", [[], ["--rate", 1000]])
def test_only_the_sharing_decoder_gains_from_repeated_prompts(decode, ticking, flags):
    flags = *flags, "--num-blocks", 7, "--max-seq-len", 64
    result = decode("compare", [tokens(40)] * 4, 4, *flags).json
    decoders = result["decoders"] or result["rates"][0]["decoders"]
    assert (decoders["paged"]["peak_running"], decoders["sharing"]["peak_running"]) == (2, 4)
    result = decode("compare", [tokens(40)] * 4, 4, *flags, "--no-prefix-cache").json
    assert "sharing" not in (result["decoders"] or result["rates"][0]["decoders"])


def test_the_sweep_marks_where_each_decoder_runs_out(tiny, tmp_path, saved):
    """Of 16 blocks, a row takes 8, a tight reservation 4, and a paged request 2 and then 4."""
    flags = ["--model", tiny, "--device", "cpu", "--prompt", "Hi", "--ignore-eos", *TWO_ROWS]
    flags += ["--max-new-tokens", 30, "--sweep", 6, 1, 4]
    lines = command("compare", *flags, "--plot", tmp_path / "a.png").out.splitlines()
    marks = ["naive runs out after 2", "tight runs out after 4", "paged preempts at 6"]
    assert lines[-1] == f"Memory: {'; '.join(marks)}"
    (axes,) = saved[0].axes
    assert [text.get_text() for text in axes.texts] == marks
    assert [line.get_xdata()[0] for line in axes.lines[3:]] == [2, 4, 6]
    for line, row in zip(axes.lines[:3], lines[-4:-1], strict=True):
        assert list(line.get_xdata()) == [1, 4, 6]
        assert line.get_label().startswith(row.split()[1])
        assert row.endswith(f" {line.get_ydata()[-1]:,.0f} tokens/s")

    sweep = command("compare", *flags, "--json").json["sweep"]
    assert [point["requests"] for point in sweep] == [1, 4, 6]
    at_once = [[each["peak_running"] for each in point["decoders"].values()] for point in sweep]
    assert at_once == [[1, 1, 1], [2, 4, 4], [2, 4, 6]]
    for point in sweep:
        assert list(point["decoders"]) == ["naive", "tight", "paged"]
        assert {each["same_as_naive"] for each in point["decoders"].values()} == {point["requests"]}


# ---- A user's scheduler ------------------------------------------------------------------------

LAST_FIRST = """
from paged_llama.paged import Scheduler

class LastFirst(Scheduler):
    def add(self, request):
        super().add(request)
        self.waiting.rotate(1)
"""


def test_a_users_scheduler_gets_a_column_and_rows_of_its_own(decode, tmp_path, ticking):
    (tmp_path / "mine.py").write_text(LAST_FIRST)
    flags = *TWO_ROWS, "--max-running", 1, "--scheduler", f"{tmp_path / 'mine.py'}:LastFirst"
    decoders = decode("compare", PROMPTS, NEW, *flags).json["decoders"]
    ours, theirs = (decoders[n]["trace"]["first_token_seconds"] for n in ("sharing", "LastFirst"))
    assert ours == sorted(ours) and theirs == sorted(theirs, reverse=True)
    assert decoders["LastFirst"]["same_as_naive"] == 5
    (point,) = decode("compare", PROMPTS, NEW, *flags, "--rate", 1000).json["rates"]
    waits = column(point["decoders"]["LastFirst"], "first_token")[1:]
    assert waits == sorted(waits, reverse=True)
    assert_one_message(decode("compare", PROMPTS, NEW, *flags, *flags[-2:]), 2, "two decoders")


# ---- Requests that arrive over time ------------------------------------------------------------


@pytest.fixture
def ticking(monkeypatch):
    """Every step takes one second."""
    monkeypatch.setattr(rates, "perf_counter", itertools.count().__next__)


def column(decoder, name):
    return [request[name] for request in decoder["requests"]]


def test_arrivals_are_a_poisson_process():
    gaps = np.diff(rates.poisson(20_000, 4, seed=0))
    for seconds in (0.05, 0.25, 0.75):
        assert (gaps > seconds).mean() == pytest.approx(np.exp(-4 * seconds), abs=0.01)
    assert rates.poisson(5, 2, 0) == pytest.approx([2 * at for at in rates.poisson(5, 4, 0)])
    assert rates.poisson(5, 2, 0) != rates.poisson(5, 2, 1)


def test_latencies_worked_out_on_paper(decode, tiny, ticking, monkeypatch):
    monkeypatch.setattr(rates, "poisson", lambda *_: [0.5, 1, 1, 2, 100])
    result = decode("compare", PROMPTS, NEW, *TWO_ROWS, "--rate", 1)
    ((rate, decoders),) = [(each["rate"], each["decoders"]) for each in result.json["rates"]]
    reserved, pool = decoders["reserved"], decoders["paged"]
    assert (rate, reserved["peak_running"], pool["peak_running"]) == (1, 2, 4)
    # A request joins when the step in progress ends. With two rows, two wait for one to free.
    assert column(pool, "first_token") == [1.5, 2.5, 2.5, 3.5, 101]
    assert column(pool, "last_token") == [6.5, 3.5, 5.5, 11.5, 103]
    assert column(reserved, "first_token") == [1.5, 2.5, 4.5, 7.5, 101]
    assert column(reserved, "last_token") == [6.5, 3.5, 7.5, 15.5, 103]
    for decoder, latencies, waits in (
        (pool, [6 / 6, 2.5 / 2, 4.5 / 4, 9.5 / 9, 3 / 3], (1.5, 1.5)),
        (reserved, [6 / 6, 2.5 / 2, 6.5 / 4, 13.5 / 9, 3 / 3], (1.5, 5.42)),
    ):
        assert decoder["normalized_latency"] == pytest.approx(sum(latencies) / 5)
        assert (decoder["ttft_p50"], decoder["ttft_p99"]) == pytest.approx(waits)
        assert decoder["tokens_per_second"] == sum(NEW) / 103
        expected = [greedy(tiny, prompt, count) for prompt, count in zip(PROMPTS, NEW, strict=True)]
        assert column(decoder, "token_ids") == expected


def test_the_queue_grows_only_under_load_and_only_for_the_reserving_decoder(decode, ticking):
    result = decode("compare", PROMPTS * 2, NEW * 2, *TWO_ROWS, "--rate", 100, 0.001, "--seed", 3)
    assert [each["rate"] for each in result.json["rates"]] == [0.001, 100]
    calm, busy = (each["decoders"] for each in result.json["rates"])
    assert [each["normalized_latency"] for each in calm.values()] == pytest.approx([1, 1, 1])
    assert busy["reserved"]["normalized_latency"] > 2 * busy["paged"]["normalized_latency"]
    for decoder in busy.values():
        assert column(decoder, "arrival") == rates.poisson(10, 100, 3)


@pytest.mark.parametrize("context", [42, 48])
def test_reserving_is_one_block_as_long_as_the_context(decode, ticking, context):
    prompts = [tokens(32) + tokens(length) for length in range(1, 8)]  # which could share
    flags = "--max-seq-len", context, "--kv-memory", 3 * context * 512, "--max-batch-tokens", 20
    ours, huge = (
        decode("compare", prompts, 20, *flags, "--rate", 1, *more).json["rates"][0]["decoders"]
        for more in ([], ["--block-size", context])
    )
    assert ours["reserved"] == huge["paged"] != ours["sharing"]


def test_a_preemption_does_not_move_the_first_token(decode, ticking, monkeypatch):
    monkeypatch.setattr(rates, "poisson", lambda *_: [0, 0])
    flags = "--num-blocks", 3, "--max-seq-len", 48, "--rate", 1
    result = decode("compare", [tokens(15), tokens(15, 1)], 20, *flags)
    pool = result.json["rates"][0]["decoders"]["paged"]
    assert pool["preemptions"] and column(pool, "first_token") == [1, 1]
    assert column(pool, "last_token") == [20, 38]


def test_the_table_and_the_figure_of_rates(tiny, tmp_path, ticking, saved):
    flags = ["--model", tiny, "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", 3]
    flags += ["--ignore-eos", "--plot", tmp_path / "plot.png", "--rate", 0.001, 1000]
    lines = command("compare", 3, *flags, *TWO_ROWS).out.splitlines()
    assert " ".join(lines[4].split()) == "0.001 paged 1,000.0 ms 1.00 s 1.00 s 0 1 0"
    latency, first = saved[0].axes
    for line, wait, row in zip(latency.lines, first.lines, lines[6:], strict=True):
        assert line.get_label().startswith(row.split()[1])
        assert list(line.get_xdata()) == [0.001, 1000]
        assert f"{line.get_ydata()[1]:,.1f} ms  {wait.get_ydata()[1]:6.2f} s" in row


@pytest.mark.parametrize("others", [[], PROMPTS[:1]])
def test_a_refused_request_is_left_out_of_the_latencies(decode, tmp_path, others):
    flags = "--rate", 1, "--plot", tmp_path / "a.png"
    result = decode("compare", [tokens(200), *others], 2, *TWO_ROWS, *flags)
    assert result.status == 1 and "request 1 is refused" in result.err
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    for decoder in result.json["rates"][0]["decoders"].values():
        assert (decoder["answered"], decoder["requests"][0]) == (len(others), None)


def test_ctrl_c_prints_the_rates_that_finished(decode, monkeypatch):
    def measure(decoder, rate, real=rates.measure):
        if rate == 2:
            raise KeyboardInterrupt
        return real(decoder, rate)

    monkeypatch.setattr(rates, "measure", measure)
    result = decode("compare", PROMPTS, NEW, *TWO_ROWS, "--rate", 1, 2)
    assert (result.status, [each["rate"] for each in result.json["rates"]]) == (130, [1])
