"""The checks that run the whole scheduler: alone (stage 5), and with sharing (stages 6 and 7).

The checks need few assertions, because SchedulerBench (scheduler_bench.py) verifies every step.
A check's docstring is the title that the student sees if the check fails.
"""

from paged_llama.tools.lab.case import Case, Check, expect
from paged_llama.tools.lab.checks.bench import Sharing
from paged_llama.tools.lab.checks.scheduler_bench import SchedulerBench


def _make_the_oldest_the_victim(case: Case) -> None:
    """`schedule` must work whichever candidate `victim` returns."""
    case.comment("In this case, `victim` returns candidates[0].")
    case.override("Scheduler", victim=lambda self, candidates: candidates[0])


def _answer_random_requests(case: Case, sharing: Sharing) -> None:
    rng = case.random
    if rng.random() < 0.3:
        _make_the_oldest_the_victim(case)
    bench = SchedulerBench(
        case,
        sharing,
        num_blocks=rng.randint(3, 6),
        block_size=rng.choice([1, 2, 2, 3]),
        budget=rng.choice([2, 5, 99]),
        max_running=rng.choice([2, 3, 9]),
    )
    for name in "abcd"[: rng.randint(2, 4)]:
        length = rng.randint(1, 3 * bench.block_size)
        prompt = rng.choices([0, 1], weights=[3, 1], k=length)  # prompts often share a prefix
        samples = rng.randint(1, 3) if bench.has_ref_counts else 1
        bench.submit(name, prompt, max_tokens=rng.randint(1, 6), samples=samples)
    bench.finish()


# ---- Stage 5: scheduling with preemption ----


def one_request(case: Case) -> None:
    """One request."""
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=4, block_size=2)
    bench.submit("a", [1, 2, 3], max_tokens=3)
    bench.finish()


def two_requests(case: Case) -> None:
    """Two requests in one batch."""
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=8, block_size=2)
    bench.submit("a", [1, 2, 3], max_tokens=2)
    bench.submit("b", [4], max_tokens=3)
    bench.finish()


def prompt_over_the_budget(case: Case) -> None:
    """A prompt over the budget."""
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=8, block_size=2, budget=3)
    bench.submit("a", [1, 2, 3, 4, 5], max_tokens=2)
    bench.submit("b", [6, 7], max_tokens=2)
    bench.finish()


def limit_on_running(case: Case) -> None:
    """A limit on how many run."""
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=8, block_size=2, max_running=2)
    bench.submit("a", [1], max_tokens=2)
    bench.submit("b", [2], max_tokens=3)
    bench.submit("c", [3], max_tokens=1)
    bench.finish()


def queue_for_blocks(case: Case) -> None:
    """A queue for blocks."""
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=3, block_size=2)
    bench.submit("a", [1, 2, 3], max_tokens=2)
    bench.submit("b", [4, 5, 6], max_tokens=1)
    bench.submit("c", [7], max_tokens=1)
    bench.finish()


def a_preemption(case: Case) -> None:
    """A preemption."""
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=4, block_size=2, max_running=2)
    for name in ("a", "b", "c"):
        bench.submit(name, [1, 2, 3], max_tokens=2)
    bench.step()
    victim = case.do("scheduler.victim([a, b])")
    expect(victim in bench.scheduler.running, "a or b", case.show(victim))
    for name in ("a", "b"):
        case.do(f"scheduler.make_room([{name}])")
        bench.verify_queues()
        bench.verify_victims([bench.seqs[name]])
    bench.finish()


def _outgrow_the_pool(case: Case, max_running: int) -> None:
    bench = SchedulerBench(case, Sharing.NONE, num_blocks=3, block_size=2, max_running=max_running)
    bench.submit("a", [1, 2], max_tokens=4)
    bench.submit("b", [3, 4], max_tokens=4)
    bench.submit("c", [5], max_tokens=2)
    bench.finish()


def answers_outgrow_the_pool(case: Case) -> None:
    """Two answers that outgrow the pool."""
    _outgrow_the_pool(case, max_running=2)


def another_victim(case: Case) -> None:
    """Two answers that outgrow the pool, with the older as the victim."""
    _make_the_oldest_the_victim(case)
    _outgrow_the_pool(case, max_running=2)


def three_in_a_full_pool(case: Case) -> None:
    """Three running, and the pool full."""
    _outgrow_the_pool(case, max_running=9)


def random_requests(case: Case) -> None:
    """Requests chosen at random."""
    _answer_random_requests(case, Sharing.NONE)


PREEMPTION = [
    Check(one_request),
    Check(two_requests),
    Check(prompt_over_the_budget),
    Check(limit_on_running),
    Check(queue_for_blocks),
    Check(a_preemption),
    Check(answers_outgrow_the_pool),
    Check(another_victim),
    Check(three_in_a_full_pool),
    Check(random_requests, seeds=40),
]


# ---- Stage 6: several samples of a prompt ----


def three_samples(case: Case) -> None:
    """Three samples of one prompt."""
    bench = SchedulerBench(case, Sharing.FORKS, num_blocks=9, block_size=2)
    bench.submit("a", [1, 2, 3], max_tokens=3, samples=3)
    bench.finish()


def no_room_for_copies(case: Case) -> None:
    """Samples with no room for their copies."""
    bench = SchedulerBench(case, Sharing.FORKS, num_blocks=2, block_size=2)
    bench.submit("a", [1, 2, 3], max_tokens=2, samples=3)
    bench.finish()


def more_samples_than_may_run(case: Case) -> None:
    """More samples than may run."""
    bench = SchedulerBench(case, Sharing.FORKS, num_blocks=9, block_size=2, max_running=2)
    bench.submit("a", [1, 2, 3], max_tokens=3, samples=3)
    bench.finish()


def random_requests_with_forks(case: Case) -> None:
    """Requests chosen at random."""
    _answer_random_requests(case, Sharing.FORKS)


SAMPLES = [
    Check(three_samples),
    Check(no_room_for_copies),
    Check(more_samples_than_may_run),
    Check(random_requests_with_forks, seeds=40),
]


# ---- Stage 7: the prefix cache ----


def equal_prompts_in_one_step(case: Case) -> None:
    """Equal prompts that arrive together share their blocks."""
    bench = SchedulerBench(case, Sharing.PREFIX_CACHE, num_blocks=8, block_size=2)
    bench.submit("a", [1, 2, 3, 4, 5], max_tokens=2)
    bench.submit("b", [1, 2, 3, 4, 5], max_tokens=2)
    bench.step()
    full_blocks = bench.seqs["a"].block_table[:2]
    case.expect_equal("the start of b's table", bench.seqs["b"].block_table[:2], full_blocks)
    bench.finish()


def victim_finds_its_blocks(case: Case) -> None:
    """A preempted sequence may find its own blocks."""
    bench = SchedulerBench(case, Sharing.PREFIX_CACHE, num_blocks=4, block_size=2)
    bench.submit("a", [1, 2], max_tokens=4)
    bench.submit("b", [3, 4], max_tokens=4)
    bench.finish()


def random_requests_with_the_cache(case: Case) -> None:
    """Requests chosen at random."""
    _answer_random_requests(case, Sharing.PREFIX_CACHE)


PREFIX_CACHE = [
    Check(equal_prompts_in_one_step),
    Check(victim_finds_its_blocks),
    Check(random_requests_with_the_cache, seeds=40),
]
