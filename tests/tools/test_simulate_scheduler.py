"""`simulate` against the two scripts, and with a scheduler of the user's own."""

import random

import pytest
from support import assert_one_message, command, tokens

# Ten requests, for a pool that holds about three of them.
rng = random.Random(0)
LENGTHS = [(rng.randint(5, 60), rng.randint(1, 30)) for _ in range(10)]
POOL = "--kv-memory", 160 * 512, "--block-size", 4  # a token of the tiny Llama takes 512 bytes

POLICIES = """
from paged_llama import paged

class Same(paged.Scheduler):
    pass

class ShortestAnswerFirst(paged.Scheduler):
    def admit(self):
        self.waiting = type(self.waiting)(sorted(self.waiting, key=lambda s: s.request.max_tokens))
        return super().admit()

class Inspects(paged.Scheduler):
    def __init__(self, blocks, max_batch_tokens, max_running):
        super().__init__(blocks, max_batch_tokens, max_running)
        self.found_in_cache = 0

    def admit(self):
        if self.waiting:
            self.found_in_cache += len(self.blocks.cached_prefix(self.waiting[0]))
        return super().admit()

    def extend(self, ready, logits):
        super().extend(ready, logits)
        if not self.waiting and not self.running:
            assert self.found_in_cache and all(seq.request.finished for seq in ready)

class Greedy(paged.Scheduler):
    def chunk(self, seq, budget):
        return len(seq.tokens) + 1

class Picky(paged.Scheduler):
    def add(self, request):
        if len(request.prompt) < 30:
            super().add(request)

class Paged(paged.Scheduler):
    pass
"""


@pytest.fixture
def simulate(tiny, tmp_path):
    def run(lengths, *flags):
        path = tmp_path / "lengths.csv"
        rows = [f"{prompt},{answer}" for prompt, answer in lengths]
        path.write_text("\n".join(["prompt_tokens,output_tokens", *rows]))
        model = "--model", tiny, "--dtype", "float32"
        return command("simulate", len(lengths), "--lengths", path, *model, *flags)

    return run


@pytest.fixture
def script(decode):
    """The real script, on random prompts and answers of these lengths."""

    def run(name, lengths, *flags):
        prompts = [tokens(prompt, seed) for seed, (prompt, _) in enumerate(lengths)]
        return decode(name, prompts, [answer for _, answer in lengths], *flags)

    return run


@pytest.fixture
def scheduler(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(POLICIES)
    return lambda name: f"--scheduler={path}:{name}"


@pytest.mark.parametrize("flags", [[], ["--no-prefix-cache"], ["--max-batch-tokens", 16]])
def test_the_paged_figures_are_the_scripts(simulate, script, flags):
    real = script("paged", LENGTHS, *POOL, *flags).stats
    assert real["recomputed_tokens"] > 0

    table = simulate(LENGTHS, *POOL, *flags, "--json").json["policies"]["paged"]
    for field in ("steps", "preemptions", "computed_ratio"):
        assert table[field] == real[field], field

    forecast = simulate(LENGTHS, *POOL, *flags, "--scripts", "--json").json["scripts"]["paged"]["4"]
    for field in ("steps", "peak_running", "fragmented_bytes", "fragmented_fraction"):
        assert forecast[field] == real[field], field


def test_the_tables_waste_is_the_scripts_also_while_a_prompt_is_in_chunks(simulate, script):
    lengths = [(300, 3), (45, 9)]
    flags = "--kv-memory", "1MB", "--max-batch-tokens", 32
    real = script("paged", lengths, *flags).stats["fragmented_fraction"]
    table = simulate(lengths, *flags, "--json").json["policies"]["paged"]
    assert table["fragmented_fraction"] == pytest.approx(real) and real < 0.05


def test_the_naive_figures_are_the_scripts(simulate, script, monkeypatch):
    monkeypatch.setattr("paged_llama.naive.PREFILL_CHUNK", 32)
    flags = "--max-seq-len", 128, "--kv-memory", 700 * 512
    forecast = simulate(LENGTHS, *flags, "--scripts", "--json").json["scripts"]
    assert (forecast["naive_fits"], forecast["naive_most_requests"]) == (False, 5)
    real = script("naive", LENGTHS[:5], *flags).stats
    for field in ("steps", "peak_running", "fragmented_bytes", "fragmented_fraction"):
        assert forecast["naive"][field] == real[field], field

    refusal = script("naive", LENGTHS[:6], *flags).err.splitlines()[-1]
    assert refusal.split(" fit.")[0] in simulate(LENGTHS[:6], *flags, "--scripts").out
    assert "out of memory" not in simulate(LENGTHS[:5], *flags, "--scripts").out


def test_llama_3_8b_on_24_gb_is_close_to_the_original_projects_naive_figures():
    forecast = command("simulate", 49, "--scripts", "--json").json["scripts"]
    assert forecast["naive_most_requests"] == 7
    assert forecast["naive"]["fraction_of_gpu"] == pytest.approx(0.2846, abs=0.01)
    assert list(forecast["paged"]) == ["256", "16"]
    assert forecast["paged"]["256"]["peak_running"] == 49


def test_each_scheduler_has_a_row_beside_the_defaults(simulate, scheduler):
    names = ["Same", "ShortestAnswerFirst", "Inspects"]
    flags = *POOL, "--max-seq-len", 128, "--rate", 1_000_000, *map(scheduler, names)
    result = simulate(LENGTHS, *flags, "--json").json
    usages = result["policies"]
    latencies = result["rates"][0]["policies"]
    assert list(usages) == list(latencies) == ["max", "pow2", "oracle", "paged", *names]
    assert usages["Same"] == usages["Inspects"] == usages["paged"]
    assert latencies["Same"] == latencies["paged"]
    sooner = latencies["ShortestAnswerFirst"]["normalized_latency"]
    assert sooner < latencies["paged"]["normalized_latency"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--rate", 1000], ["--rate", 1000, 2000]])
def test_a_schedulers_name_is_in_the_table_and_the_plot(simulate, scheduler, flags, tmp_path):
    plot = tmp_path / "plot.svg"
    result = simulate(LENGTHS, *POOL, *flags, scheduler("ShortestAnswerFirst"), "--plot", plot)
    assert "\nShortestAnswerFirst " in result.out
    assert "ShortestAnswerFirst" in plot.read_text()


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["Greedy"], "Greedy breaks a rule"),
        (["Picky"], "Picky did not answer every request"),
        (["Same", "Same"], "already called Same"),
        (["Paged"], "already called Paged"),
        (["Missing"], "no class Missing"),
    ],
)
def test_a_scheduler_that_cannot_be_used(simulate, scheduler, names, words):
    assert_one_message(simulate(LENGTHS, *POOL, *map(scheduler, names)), 2, words)


def test_a_note_says_if_a_scheduler_cannot_see_the_whole_queue(simulate, scheduler, monkeypatch):
    whole = simulate(LENGTHS, *POOL, scheduler("Same"), "--json")
    monkeypatch.setattr("paged_llama.tools.simulate.paging.MOST_QUEUED_TOKENS", 200)
    part = simulate(LENGTHS, *POOL, scheduler("Same"), "--json")
    assert "sees only the first" in part.err and "sees only" not in whole.err
    assert part.json["policies"] == whole.json["policies"]  # first come, first served is unchanged
