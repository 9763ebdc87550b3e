"""`simulate`: memory, preemption, traces and bad input. Sizes and time have files of their own."""

import json
import random

import pytest
from support import ROOT, assert_one_message, command, process, use_outside_packages

from paged_llama.model.checkpoint import parameters
from paged_llama.model.config import read_config
from paged_llama.tools.simulate import experiment
from paged_llama.tools.simulate.allocators import BuddyAllocator, FirstFit
from paged_llama.tools.simulate.contiguous import CONTIGUOUS, run_contiguous
from paged_llama.tools.simulate.meter import Meter
from paged_llama.tools.simulate.paging import PagedOptions, run_paged
from paged_llama.tools.simulate.roofline import Roofline
from paged_llama.tools.simulate.shapes import BUILT_IN, find
from paged_llama.tools.simulate.tables import SHARES

ANY_MACHINE = Roofline(BUILT_IN["llama3-8b"], 2, 131_072, 1e12, 1e14)


@pytest.fixture
def no_sweep(monkeypatch):
    """Each block size costs seconds on the shipped lengths."""
    monkeypatch.setattr(experiment, "SWEEP", ())


@pytest.fixture
def lengths(tmp_path):
    def write(*rows):
        path = tmp_path / "lengths.csv"
        path.write_text("\n".join(["prompt_tokens,output_tokens", *rows]))
        return path

    return write


class Recorder(Meter):
    """Keeps every step, and whether it had a queue."""

    def __init__(self, lengths):
        super().__init__(lengths, ANY_MACHINE)
        self.steps = []
        self.queues = []

    def record(self, step, has_queue):
        super().record(step, has_queue)
        self.steps.append(step)
        self.queues.append(has_queue)


def contiguous(lengths, policy, slots, context):
    meter = Recorder(lengths)
    run_contiguous(meter, CONTIGUOUS[policy], slots, context)
    return meter


def paged(lengths, slots, block_size=4, **rules):
    meter = Recorder(lengths)
    run_paged(meter, slots, block_size, PagedOptions(**rules))
    return meter


# ---- The allocators and policies, on cases small enough for paper


@pytest.mark.parametrize(
    ("kind", "sizes", "starts"),
    [
        (
            BuddyAllocator,
            (513, 257, 256, 128, 64, 32, 8, 1),
            [None, 0, 512, 768, 896, 960, 992, None],
        ),
        (FirstFit, (1001, 999, 1, 1), [None, 0, 999, None]),
    ],
)
def test_ranges_never_overlap_and_merge_again(kind, sizes, starts):
    pool, live, rng = kind(1000), {}, random.Random(0)
    for _ in range(2000):
        size = rng.randint(1, 150)
        if (start := pool.allocate(size)) is None:
            for start in rng.sample(list(live), len(live) // 2 + 1):
                pool.release(start)
                del live[start]
            continue
        assert start + size <= 1000
        assert all(start + size <= other or other + n <= start for other, n in live.items())
        live[start] = size
    for start in live:
        pool.release(start)
    assert [pool.allocate(n) for n in sizes] == starts


@pytest.mark.parametrize(
    ("policy", "never_used", "rounding"), [("max", 9, 0), ("pow2", 2, 7), ("oracle", 0, 1)]
)
def test_a_contiguous_request(policy, never_used, rounding):
    meter = contiguous([(5, 3)] * 2, policy, slots=16, context=16)
    steps = [(s.running, s.tokens, s.reserved, s.never_used, s.rounding) for s in meter.steps]
    alone = [(1, 5 + n, 2 - n, never_used, rounding) for n in range(3)]
    if policy == "oracle":  # 7 slots round up to 8, so both fit; the others take all 16
        assert steps == [tuple(2 * n for n in step) for step in alone]
        assert meter.queues == [False] * 3
    else:
        assert steps == alone * 2
        assert meter.queues == [True] * 3 + [False] * 3


def test_a_paged_request():
    splits = [(s.tokens, s.reserved, s.never_used, s.free) for s in paged([(3, 4)], 16).steps]
    assert splits == [(3, 1, 0, 12), (4, 0, 0, 12), (5, 1, 2, 8), (6, 0, 2, 8)]


def test_under_a_steady_load_only_steps_with_a_queue_count():
    meter = contiguous([(5, 3), (1, 9)], "max", slots=20, context=16)
    usage = meter.usage(20, steady_load=True)
    assert (usage.token_fraction, usage.free_fraction, usage.steps) == (6 / 20, 0, 12)
    assert usage.external_fraction == pytest.approx(4 / 20)

    # Those 4 slots are lost in the 3 steps with a queue, and free in the other 9.
    usage = meter.usage(20, steady_load=False)
    assert (usage.external_fraction, usage.free_fraction) == pytest.approx((1 / 20, 3 / 20))


@pytest.mark.parametrize(("prefix_cache", "recomputed"), [(False, 12), (True, 4)])
def test_what_one_preemption_costs(prefix_cache, recomputed):
    # Six blocks of 4. Each request has three by step 5, and in step 6 the first needs a fourth.
    # The second loses its three, of which the first takes one. It returns in step 9.
    meter = paged([(8, 8)] * 2, 24, prefix_cache=prefix_cache)
    assert (len(meter.steps), meter.preemptions) == (11, 1)
    assert meter.computed_ratio == (30 + recomputed) / 30


@pytest.mark.parametrize(("watermark", "at_once"), [(0, 5), (0.2, 4), (0.21, 3), (0.99, 1)])
def test_a_watermark_keeps_its_share_free(watermark, at_once):
    assert paged([(8, 1)] * 6, 40, watermark=watermark).steps[0].running == at_once


@pytest.mark.parametrize(
    ("victim", "lost"),
    [(None, 10), ("youngest", 10), ("oldest", 8), ("largest", 15), ("smallest", 3)],
)
def test_the_victim(victim, lost):
    # The pool is full after the prompts, and in step 2 only the first needs a block.
    meter = paged([(8, 2), (3, 2), (15, 2), (10, 2)], 40, victim=victim, prefix_cache=False)
    assert (meter.preemptions, meter.computed_ratio) == (1, (40 + lost) / 40)


def test_any_rules_finish_every_request():
    rng = random.Random(0)
    for _ in range(100):
        lengths = [(rng.randint(1, 20), rng.randint(1, 20)) for _ in range(12)]
        meter = paged(
            lengths,
            slots=48,
            block_size=rng.choice([1, 3, 16]),
            watermark=rng.choice([0, 0.1, 0.9]),
            victim=rng.choice([None, "oldest", "largest", "smallest"]),
            max_batch_tokens=rng.choice([None, 1, 7]),
            prefix_cache=rng.choice([True, False]),
        )
        assert sum(step.produced for step in meter.steps) == sum(answer for _, answer in lengths)
        assert all(min(step) >= 0 for step in meter.steps)


def test_memory_that_nobody_wanted_is_free():
    flags = 49, "--preset", "llama3-8b-24gb", "--block-size", 256
    policies = command("simulate", *flags, "--json").json["policies"]
    assert policies["paged"]["external_fraction"] == pytest.approx(0)
    assert policies["paged"]["free_fraction"] == pytest.approx(0.81, abs=0.01)
    for usage in policies.values():
        assert sum(usage[share] for share in SHARES) == pytest.approx(1)
        assert not usage["pool_filled"]  # Max has a queue, but is measured as the others are


def test_memory_is_free_while_requests_wait_only_for_the_token_budget():
    usage = paged([(8, 2)] * 20, 400, max_batch_tokens=4).usage(400, steady_load=True)
    assert usage.pool_filled and usage.external_fraction == pytest.approx(0)


@pytest.mark.slow
def test_an_edit_to_the_script_shows(tmp_path):
    script = (ROOT / "llama3-paged.py").read_text("utf-8")
    edit = "max(candidates, key=lambda seq: len(seq.tokens))"
    (tmp_path / "llama3-paged.py").write_text(script.replace("candidates[-1]", edit), "utf-8")
    start = f"import sys; sys.path.insert(1, {str(ROOT)!r}); from paged_llama.__main__ import main"
    flags = 20, "--kv-memory", "2GB", "--json"
    edited = process("-c", f"{start}; main()", "simulate", *flags, cwd=tmp_path).json
    plain = command("simulate", *flags).json
    largest = command("simulate", *flags, "--victim", "largest").json
    assert edited["policies"] == largest["policies"] != plain["policies"]


def test_a_large_pool_gets_enough_requests_to_fill_it(lengths):
    result = command("simulate", "--lengths", lengths("18,2"), "--kv-memory", "12GiB", "--json")
    assert result.json["requests"] == 3146  # four times 15,728 slots, at 20 tokens each
    assert result.json["policies"]["paged"]["pool_filled"] and "whole run" not in result.err


# ---- Capacity

SEVENTY_B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.mark.parametrize("name", ["llama3-70b", "meta-llama/Meta-Llama-3-70B-Instruct", "file"])
def test_chats_of_2000_tokens_with_llama_3_70b_on_three_80_gb_gpus(name, tmp_path):
    # A layer:  q and o 2 x 8192 x 8192 = 134,217,728; k and v 2 x 8192 x 1024 = 16,777,216;
    #           MLP 3 x 8192 x 28672 = 704,643,072; norms 16,384. In all 855,654,400.
    # Weights:  80 layers 68,452,352,000; embedding and head 2 x 128,256 x 8192 = 2,101,346,304;
    #           last norm 8,192. In all 70,553,706,496, or 141,107,412,992 bytes.
    # A GPU:    0.9 of 80 GiB is 77,309,411,328. Sampling takes 1,024 x 128,256 x 40 =
    #           5,253,365,760 of that, and NCCL 1,932,735,283, which leaves 70,123,310,285.
    # Cache:    three of those less the weights. A token: 2 x 80 x 8 x 128 x 2 = 327,680.
    # The fullest GPU has 3 of the 8 KV heads, so a slot takes 9/8 of that: 368,640.
    # So 187,886 slots: 22 contexts of 8,192, or 11,742 blocks, of which a chat takes 125.
    if name == "file":
        name = tmp_path / "config.json"
        name.write_text(json.dumps(SEVENTY_B))
    flags = "--model", name, "--gpus", 3, "--gpu-memory", "80GB", "--chat-tokens", 2000
    result = command("simulate", *flags, "--json").json
    setup = [result[key] for key in ("weight_bytes", "kv_memory", "kv_bytes_per_token", "slots")]
    assert setup == [141_107_412_992, 69_262_517_863, 327_680, 187_886]
    assert list(result["capacity"].values()) == [2000, 11_742, 125, 22, 93]


def test_capacity_follows_the_number_type_context_and_block_size():
    flags = "--dtype", "float32", "--max-seq-len", 1000, "--block-size", 256, "--chat-tokens", 257
    result = command("simulate", "--model", "llama3-8b", "--kv-memory", "1GiB", *flags, "--json")
    assert (result.json["kv_bytes_per_token"], result.json["slots"]) == (2**18, 4096)
    assert list(result.json["capacity"].values()) == [257, 16, 2, 4, 8]


@pytest.mark.slow
def test_the_built_in_shapes_are_metas(tmp_path):
    use_outside_packages("llama_models")
    checked = set()
    for model in pytest.importorskip("llama_models.sku_list").all_registered_models():
        if model.pth_file_count == 16:  # 405B for 16 GPUs, which holds each KV head twice
            continue
        name = (model.huggingface_repo or "").lower().removesuffix("-instruct")
        if (name := name.replace("meta-llama/llama-", "llama")) in BUILT_IN:
            (tmp_path / "params.json").write_text(json.dumps(model.arch_args))
            ours, metas = find(model.huggingface_repo), read_config(tmp_path)
            for key in ("dim", "layers", "heads", "kv_heads", "head_dim", "hidden", "vocab"):
                assert getattr(ours, key) == getattr(metas, key), (name, key)
            assert ours.context == model.max_seq_length
            checked.add(name)
    assert checked == set(BUILT_IN) - {"opt-13b", "qwen3-32b"}
    assert round(parameters(BUILT_IN["llama3.2-1b"]) / 1e9, 2) == 1.24  # tied, or it would be 1.5


@pytest.mark.slow
def test_when_no_naive_request_fits_the_message_names_the_context(tiny):
    flags = "--model", tiny, "--kv-memory", "300kB", "--dtype", "float32"
    assert_one_message(command("naive", 1, "--device", "cpu", *flags), 1, "--max-seq-len")
    result = command("simulate", 20, *flags)
    assert "= 0 at once (try a smaller --max-seq-len)" in result.out
    assert "left out Max" in result.err and "Paged (blocks of 16)" in result.out


# ---- Files, the printout and bad input

TRACES = {
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    "2024-02-01 09:00:00.1000000,200,30\r\n2024-02-01 09:01:00.1000000,700,90\r\n",
    "burst.csv": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "3,A,200,30,230,API log\n8,B,150,0,150,API log\n63,A,700,90,790,API log\n",
    "mooncake.jsonl": '{"timestamp": 0, "input_length": 200, "output_length": 30, "hash_ids": []}\n'
    '{"timestamp": 60000, "input_length": 700, "output_length": 90, "hash_ids": [0]}\n',
}


@pytest.mark.parametrize("name", TRACES)
def test_a_public_traces_shape_with_its_times(name, tmp_path):
    (path := tmp_path / name).write_bytes(TRACES[name].encode())
    result = command("simulate", 2, "--lengths", path, "--trace-times", "--json")
    assert (result.json["mean_prompt_tokens"], result.json["mean_output_tokens"]) == (450, 60)
    assert ("skipped 1 failed request" in result.err) == (name == "burst.csv")
    (timed,) = result.json["rates"]
    assert timed["policies"]["paged"]["steps"] == 30 + 90  # a minute apart, they share no step
    assert not result.json["published_rate_ratios"]


@pytest.mark.slow
def test_a_long_trace_is_sampled(lengths, no_sweep):
    result = command("simulate", "--lengths", lengths(*["100,2", "300,2"] * 60_000), "--json")
    assert "120,000 rows: using a random sample of 2,000" in result.err
    assert result.json["requests"] == 2000


@pytest.mark.slow
def test_own_lengths_with_the_sweep_and_a_plot(lengths, tmp_path):
    path, plot = lengths("300,20", "700,9", "2048,5", "2040,500"), tmp_path / "plot.SVG"
    flags = "--max-seq-len", 2048, "--block-size", 8, "--plot", plot
    result = command("simulate", "--lengths", path, *flags)
    assert result.status == 0
    for words in ("1 row left out", "1 answer cut short", "repeating 3 rows"):
        assert words in result.err
    assert "1,013 tokens in and 12 out" in result.out and "Preemptions" in result.out
    sweep = [line.split() for line in result.out.split("Block size")[1].splitlines()[2:6]]
    assert [cells[0] for cells in sweep] == ["8", "16", "64", "256"]
    assert float(sweep[0][1][:-1]) > float(sweep[-1][1][:-1])
    assert "Share of the KV cache (%)" in plot.read_text()


def test_a_long_trace_runs_whole(lengths):
    flags = "--lengths", lengths("9000,3", "100,5"), "--model", "llama3.1-8b", "--json"
    result = command("simulate", 2, *flags)
    assert (result.json["mean_prompt_tokens"], result.json["mean_output_tokens"]) == (4550, 4)
    assert result.json["context"] == 16_384 and "max" in result.json["policies"]


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ("3000,5", "", ["3,005", "--model", "--max-seq-len 2048"]),
        ("2040,20", "--rate 2", ["2,060", "--max-seq-len 2048"]),  # only the answer is too long
        ("9000,5", "--scripts", ["--max-seq-len 8192"]),
        ("30000,5", "--model llama3.1-8b", ["--kv-memory", "--max-seq-len 22881"]),
    ],
)
def test_a_trace_is_not_cut_unless_that_is_asked_for(lengths, row, flags, words):
    result = command("simulate", "--lengths", lengths("10,10", row), *flags.split())
    assert_one_message(result, 2, *words)


def test_the_unit_of_a_traces_times(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("timestamp,prompt_tokens,output_tokens\n0,200,30\n60,700,90\n")

    def steps(unit):
        flags = "--lengths", path, "--trace-times", "--time-unit", unit, "--json"
        return command("simulate", 2, *flags).json["rates"][0]["policies"]["paged"]["steps"]

    assert steps("seconds") == 30 + 90
    assert steps("milliseconds") < 100  # now they run together


def test_requests_too_few_to_fill_the_pool(lengths, no_sweep):
    result = command("simulate", "--lengths", lengths("1,1"), "--json", 50)
    assert "too short to keep the pool full" in result.err
    assert not result.json["policies"]["oracle"]["pool_filled"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--plot plot.txt", ".png"),
        ("--plot missing/plot.png", "cannot write"),
        ("--block-size 20000", "15,728 slots"),
        ("--lengths missing.csv", "cannot read"),
        ("--lengths lengths.csv --max-seq-len 2048", "no prompt"),
        ("--time-unit days", "--trace-times"),
        ("many", "N, the number of requests"),
        ("--scripts --rate 2", "not both"),
        ("--scripts --gpu h100", "--kv-memory"),
        ("--gpu-memory lots", "not a size"),
        ("--model llama3-8b --gpu-memory 1GB", "that takes more --gpu-memory"),
        ("--lengths lengths.csv --trace-times", "timestamp"),
        ("--trace-times", "--lengths"),
        ("--watermark 5", "such as 0.05"),
        ("--watermark nan", "--watermark"),
        ("--rate 0", "--rate"),
        ("--max-batch-tokens 0", "--max-batch-tokens"),
        ("--max-batch-tokens 64 128", "one --rate"),
        ("--model llama4", "llama3-70b"),
        ("--model lengths.csv", "called config.json"),
        ("--model llama3-8b --preset opt-13b", "not both"),
        ("--model llama3-70b --gpu-memory 24GB", "--gpus 8"),
        ("--kv-memory 1GB --gpu-memory 80GB", "not both"),
        ("--gpus 2", "--gpu-memory"),
        ("--gpu h900", "h100"),
        ("--gpu-memory-utilization 0.9", "needs --gpu or --gpu-memory"),
        ("--gpu h100 --gpu-memory-utilization 90", "from 0.001 to 1"),
        ("--gpu h100 --gpu-memory-utilization 0.9 --kv-memory 1GB", "not both"),
        ("--model llama3-70b --gpus 2 --gpu h100 --gpu-memory-utilization 0.5", "--gpus 4"),
        ("--max-seq-len 4096", "2,048"),
        ("--chat-tokens 900 --max-seq-len 800", "--max-seq-len 800"),
        ("--chat-tokens 900 --rate 2", "not both"),
    ],
)
def test_bad_input_is_refused_before_the_run(flags, words, lengths, monkeypatch):
    monkeypatch.chdir(lengths("5000,1").parent)
    monkeypatch.setattr(experiment, "Meter", None)
    assert_one_message(command("simulate", *flags.split()), 2, words)


def test_a_files_text_stays_text(lengths):
    result = command("simulate", "--lengths", lengths("1,2", "\x1b[2J,3"))
    assert_one_message(result, 2, "line 3", r"\x1b[2J")
