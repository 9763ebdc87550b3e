"""One scheduler that lives as long as the model. Requests join and leave between its steps.

The engine drives the scheduler through the same loop as llama3-paged.py, and knows nothing of
its class. It changes the logits on their way from the model to the scheduler (penalties.py), and
hears of new tokens from the requests (gains.py).
"""

import random
import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor

from paged_llama import kernels, paged
from paged_llama.api import inputs, logprobs, penalties, rules, schedulers
from paged_llama.api.gains import Gain, GainCollector
from paged_llama.api.keywords import errors_in_keywords
from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import note
from paged_llama.model.config import Config
from paged_llama.model.workload import RequestMaker, Text
from paged_llama.request import Request
from paged_llama.run import Run
from paged_llama.sampling_params import SamplingParams

__all__ = ["Engine", "Gain"]


class EnginePool(paged.BlockManager):
    """The script's block manager, with the two things that a long-lived engine adds."""

    def cached_prefix(self, seq: paged.Sequence) -> list[int]:
        if logprobs.needs_prompt_scores(seq):
            return []  # a hit would skip the very logits that score the prompt
        return super().cached_prefix(seq)

    def reset(self) -> None:
        """Make every block free and forget the prefix cache, whatever state they were in."""
        super().__init__(self.num_blocks, self.block_size, self.prefix_cache, self.on_copy)


class Engine:
    """`add`, `abort` and `step` are for one thread at a time. Any thread may call `prepare`."""

    def __init__(
        self, run: Run, seed: int = 0, scheduler_cls: type[paged.Scheduler] | None = None
    ) -> None:
        run.loader.warm_up(paged.forward)
        options = run.options
        self.run = run
        self.cache = paged.KVCache(run)
        self.blocks = EnginePool(
            run.num_blocks, run.block_size, options.prefix_cache, self.cache.copy
        )
        self._scheduler = schedulers.build(scheduler_cls or paged.Scheduler, self.blocks, options)
        # The script's scheduler is known to keep the rules, so only another pays for the checks.
        self._decode = paged.decode if scheduler_cls is None else rules.checked

        # The longest prompt and answer that fit. An answer's last token needs no slot.
        self.max_model_len = min(run.max_seq_len, run.num_blocks * run.block_size + 1)
        self.sampling_defaults = _sampling_defaults(run.config)
        self._maker = RequestMaker(run.tokenizer, run.config, self.max_model_len)
        self._seeds = random.Random(seed)
        self._collector = GainCollector(run.tokenizer)
        self._stepping = False
        self._aborted: set[Request] = set()  # to be dropped once the current step has ended

    def __setattr__(self, name: str, value: object) -> None:
        schedulers.refuse_assignment(name)
        super().__setattr__(name, value)

    @property
    def scheduler(self) -> paged.Scheduler:
        return self._scheduler

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do."""
        return bool(self.scheduler.waiting or self.scheduler.running or self._collector.gains)

    # ---- From a prompt to a request ----

    def default_params(self) -> SamplingParams:
        """The settings for a caller who gives none: those that the model's makers recommend."""
        return SamplingParams(**self.sampling_defaults)

    def prepare(
        self, prompt: inputs.Input, params: SamplingParams | None = None, number: int | None = None
    ) -> Request:
        """Tokenize and check a prompt. One that can never be answered raises ValueError.

        `number` is its place among several prompts, for the message.
        """
        params = self._checked_params(params or self.default_params())
        label = "" if number is None else f"prompt {number}: "
        try:
            parsed, cache_salt = inputs.parse(prompt)
        except BadInput as error:
            raise BadInput(f"{label}{error}", field=error.field) from None

        with errors_in_keywords():
            request = self._maker.make(parsed, number or 1, params)
            if request.error:  # the only cause is its length
                raise BadInput(label + self._too_long(request), code="context_length_exceeded")
        if isinstance(parsed, Text) and not parsed.parse_special:
            self._warn_of_control_tokens(parsed.text)

        request.params = params
        request.cache_salt = cache_salt
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]  # nothing predicts the first token
        return request

    def _checked_params(self, params: SamplingParams) -> SamplingParams:
        """A copy with a definite seed. Copying checks it again, in case a field was changed."""
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        params = replace(params, seed=seed)
        largest_id = max(params.biases, default=0)
        if largest_id >= self.run.config.vocab:
            message = f"logit_bias has the token id {largest_id}, outside the model's vocabulary"
            raise BadInput(message, field="logit_bias")
        return params

    def _too_long(self, request: Request) -> str:
        needed = self.blocks.blocks_for(len(request.prompt))
        available = self.blocks.num_blocks
        if needed > available:
            return f"{request.error}; it needs {needed:,} blocks and the pool has {available:,}"
        return str(request.error)

    def _warn_of_control_tokens(self, text: str) -> None:
        if self.run.tokenizer.has_controls(text):
            advice = 'to parse them, pass {"prompt": text, "parse_special": True}'
            warnings.warn(f"control tokens in a prompt stay text; {advice}", stacklevel=2)

    # ---- Joining and leaving ----

    def add(
        self, prompt: Request | inputs.Input, sampling_params: SamplingParams | None = None
    ) -> Request:
        """Queue a prompt, or a request from `prepare`. It can join the batch at the next step."""
        request = prompt if isinstance(prompt, Request) else self.prepare(prompt, sampling_params)
        self._collector.listen_to(request)
        self.scheduler.add(request)
        if request.error:
            raise BadInput(request.error)
        return request

    def abort(self, *requests: Request) -> None:
        """Drop these, whether waiting, running, preempted or finished, and free their blocks."""
        self._aborted.update(requests)
        # The garbage collector can close an abandoned stream in the middle of a step.
        if not self._stepping:
            self._drop_aborted()

    def _drop_aborted(self) -> None:
        if not self._aborted:
            return
        aborted = self._aborted
        self._aborted = set()
        self._collector.forget(aborted)
        for seq in [*self.scheduler.running, *self.scheduler.waiting]:
            if seq.request in aborted:
                self.scheduler.stop(seq)

    # ---- Stepping ----

    def step(self) -> list[Gain]:
        """One forward pass. After an exception the engine is sound, with its pool emptied."""
        self._stepping = True
        try:
            with kernels.stepping():
                next(self._decode(self.scheduler, self._compute), None)
        except BaseException:
            self.reset_prefix_cache()  # it may list blocks that the step did not get to write
            raise
        finally:
            self._stepping = False
            self._drop_aborted()
        return self._collector.take()

    def _compute(self, work: paged.Work) -> Tensor:
        """The logits that the scheduler samples from."""
        logits = self._forward(work)
        self._collector.keep_logits(work, logits)
        return penalties.adjust_logits(work, logits)

    def _forward(self, work: paged.Work) -> Tensor:
        if any(logprobs.needs_prompt_scores(seq) for seq, _ in work):
            return logprobs.compute_and_score_prompts(self.run, self.cache, work)
        return self.cache.compute(work)

    def reset_prefix_cache(self) -> None:
        """Start again from an empty pool. Unfinished sequences recompute their tokens."""
        scheduler = self.scheduler
        sequences = [*scheduler.running, *scheduler.waiting]
        self.blocks.reset()
        scheduler.running.clear()
        scheduler.waiting.clear()
        for seq in sequences:
            # A step that was interrupted may have left a sequence in one of two passing states.
            if seq.sample in seq.request.outputs:
                continue  # it has just finished
            if seq.sample > 0 and len(seq.tokens) == len(seq.request.prompt):
                continue  # it is a fork with no token yet, and its parent will make it again
            seq.block_table = []
            seq.num_computed = 0
            seq.status = paged.Status.WAITING
            scheduler.waiting.append(seq)


def _sampling_defaults(config: Config) -> dict[str, Any]:
    """The settings in the model's generation_config.json, as keywords of SamplingParams."""
    usable = {}
    for name, value in config.sampling_defaults.items():
        setting: dict[str, Any] = {name: value}
        try:
            SamplingParams(**setting)
        except BadInput as error:  # one bad value must not fail every request
            note(f"a setting in the model's generation_config.json is not used: {error}")
        else:
            usable[name] = value
    return usable
