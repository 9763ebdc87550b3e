"""A user's scheduler in LLM: it is used, or else the user is told why not."""

import pytest
from support import check_books, tokens

from paged_llama import LLM, SamplingParams, paged

PROMPTS = [tokens(20), tokens(9), tokens(14)]


class LastFirst(paged.Scheduler):
    """Starts the newest request first, and preempts the oldest sequence."""

    def __init__(self, blocks, max_batch_tokens, max_running):
        super().__init__(blocks, max_batch_tokens, max_running)
        self.own_pool = blocks
        self.stopped = []

    def add(self, request):
        super().add(request)
        self.waiting.rotate(1)

    def victim(self, candidates):
        return candidates[0]

    def stop(self, seq):
        self.stopped.append(seq.request)
        super().stop(seq)


class NeedsAnArgument(paged.Scheduler):
    def __init__(self, blocks, max_batch_tokens, max_running, weight):
        super().__init__(blocks, max_batch_tokens, max_running)


class SkipsInit(paged.Scheduler):
    def __init__(self, *arguments):
        pass


class NeedsItsOwnPool(paged.Scheduler):
    def __init__(self, blocks, *limits):
        super().__init__(blocks, *limits)
        self.window = blocks.window


class ForgetsToAllocate(paged.Scheduler):
    def schedule(self):
        if self.waiting:
            self.admit()
        return [(seq, len(seq.tokens) - seq.num_computed) for seq in self.running]


def make(tiny, **settings):
    return LLM(tiny, device="cpu", **{"num_blocks": 9, "block_size": 4} | settings)


@pytest.mark.parametrize("given", [LastFirst, f"{__name__}.LastFirst", f"{__name__}:LastFirst"])
def test_the_class_decides_the_order(tiny, given):
    llm = make(tiny, scheduler_cls=given, max_num_seqs=1)
    results = llm.stream(PROMPTS, SamplingParams(max_tokens=1))
    assert [result.request_id for result in results] == ["2", "1", "0"]
    assert type(llm.engine.scheduler) is LastFirst


def test_forks_penalties_and_log_probabilities_work_with_any_class(tiny):
    params = SamplingParams(
        n=2, seed=1, max_tokens=9, frequency_penalty=1.5, logprobs=1, prompt_logprobs=0
    )
    llm = make(tiny, scheduler_cls=LastFirst, max_num_batched_tokens=16)
    expected = make(tiny, num_blocks=99).generate(PROMPTS, params)
    for ours, default in zip(llm.generate(PROMPTS, params), expected, strict=True):
        assert len(ours.prompt_logprobs) == len(ours.prompt_token_ids)
        for output, other in zip(ours.outputs, default.outputs, strict=True):
            assert (output.token_ids, output.text) == (other.token_ids, other.text)
            assert output.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-3)
    assert llm.engine.scheduler.stats.preemptions


def test_the_class_hears_of_aborts_and_keeps_its_pool(tiny):
    engine = make(tiny, scheduler_cls=LastFirst, max_num_seqs=1).engine
    waiting, running = (engine.add(prompt) for prompt in PROMPTS[:2])
    engine.step()
    engine.reset_prefix_cache()
    engine.step()
    engine.abort(waiting, running)
    assert engine.scheduler.stopped == [running, waiting] and not engine.busy
    assert engine.scheduler.own_pool is engine.blocks
    check_books(engine.scheduler)


def test_a_broken_rule_is_named(tiny):
    llm = make(tiny, scheduler_cls=ForgetsToAllocate)
    with pytest.raises(ValueError, match=r"ForgetsToAllocate.*(slot|block)"):
        llm.generate(PROMPTS[0])
    assert not llm.engine.busy


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"scheduler": LastFirst}, "no keyword scheduler.*scheduler_cls"),
        ({"scheduler_cls": LastFirst(paged.BlockPool(1, 1), 1, 1)}, "not an instance"),
        ({"scheduler_cls": dict}, "subclass of"),
        ({"scheduler_cls": lambda *limits: LastFirst(*limits)}, "subclass of"),
        ({"scheduler_cls": "no_such_module.Class"}, "no_such_module"),
        ({"scheduler_cls": f"{__name__}.Missing"}, "Missing"),
        ({"scheduler_cls": NeedsAnArgument}, "weight"),
        ({"scheduler_cls": NeedsItsOwnPool}, "NeedsItsOwnPool cannot be built.*window"),
        ({"scheduler_cls": SkipsInit}, r"super\(\).__init__"),
    ],
)
def test_what_cannot_be_a_scheduler_is_refused(tiny, keywords, words):
    with pytest.raises(ValueError, match=words):
        make(tiny, **keywords)


@pytest.mark.parametrize("name", ["scheduler", "scheduler_cls"])
def test_assigning_one_later_is_refused(tiny, name):
    llm = make(tiny)
    for owner in (llm, llm.engine):
        with pytest.raises(ValueError, match=r"LLM\(scheduler_cls="):
            setattr(owner, name, LastFirst)


def test_a_class_put_in_the_scripts_place_is_used(tiny, monkeypatch):
    monkeypatch.setattr(paged, "Scheduler", LastFirst)
    assert type(make(tiny).engine.scheduler) is LastFirst
