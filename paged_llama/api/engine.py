"""`Engine`: a long-lived scheduler and KV cache. Requests join and leave between its steps.

`LLM` (llm.py) and the server (serve/worker.py) both drive an engine. Each step is one iteration
of the decode loop in llama3-paged.py, called "the script" below. The engine adds two things
without changing the scheduler: it adjusts the logits before they are sampled (penalties.py), and
it collects each new token as a `Gain` (gains.py).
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
    """The script's block manager, which can also bypass the prefix cache and be reset."""

    def cached_prefix(self, seq: paged.Sequence) -> list[int]:
        if logprobs.needs_prompt_scores(seq):
            return []  # cached tokens skip the model, and prompt_logprobs needs their logits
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
        # The checks in rules.py take time, so only a user's own scheduler gets them.
        self._decode = paged.decode if scheduler_cls is None else rules.checked

        # The limit on prompt plus answer. The + 1 is the answer's last token, which needs no slot.
        self.max_model_len = min(run.max_seq_len, run.num_blocks * run.block_size + 1)
        self.sampling_defaults = _sampling_defaults(run.config)
        self._request_maker = RequestMaker(run.tokenizer, run.config, self.max_model_len)
        self._seed_generator = random.Random(seed)
        self._collector = GainCollector(run.tokenizer)
        self._stepping = False
        self._aborted: set[Request] = set()  # to be dropped once the current step has ended

    def __setattr__(self, name: str, value: object) -> None:
        schedulers.check_assignment(name)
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
        """The settings from the model's generation_config.json, for a caller who gives none."""
        return SamplingParams(**self.sampling_defaults)

    def prepare(
        self, prompt: inputs.Input, params: SamplingParams | None = None, number: int | None = None
    ) -> Request:
        """Tokenize and check a prompt. Raises ValueError if it can never be answered.

        `number` is the prompt's position among several, from 1. Error messages begin with it.
        """
        params = self._checked_params(params or self.default_params())
        label = "" if number is None else f"prompt {number}: "
        try:
            parsed, cache_salt = inputs.parse(prompt)
        except BadInput as error:
            raise BadInput(f"{label}{error}", field=error.field) from None

        with errors_in_keywords():
            request = self._request_maker.make(parsed, number or 1, params)
            if request.error:  # `make` sets this only for a prompt that is too long
                message = label + self._too_long_message(request)
                raise BadInput(message, code="context_length_exceeded")
        if isinstance(parsed, Text) and not parsed.parse_special:
            self._warn_of_control_tokens(parsed.text)

        request.params = params
        request.cache_salt = cache_salt
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]  # nothing predicts the first token
        return request

    def _checked_params(self, params: SamplingParams) -> SamplingParams:
        """Return a checked copy that has a seed."""
        seed = self._seed_generator.getrandbits(64) if params.seed in (None, -1) else params.seed
        params = replace(params, seed=seed)  # validates again, as the caller may have set a field
        largest_id = max(params.biases, default=0)
        if largest_id >= self.run.config.vocab:
            message = f"logit_bias has the token id {largest_id}, outside the model's vocabulary"
            raise BadInput(message, field="logit_bias")
        return params

    def _too_long_message(self, request: Request) -> str:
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
        self._collector.watch(request)
        self.scheduler.add(request)
        if request.error:
            raise BadInput(request.error)
        return request

    def abort(self, *requests: Request) -> None:
        """Drop the requests, whether waiting, running or finished, and free their blocks."""
        self._aborted.update(requests)
        # This can be called during a step, when the garbage collector closes an abandoned stream.
        # The scheduler must not change then, so `step` drops the requests at its end.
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
        """Run one forward pass, and return the new tokens.

        If the step raises, the pool is emptied and the engine remains usable.
        """
        self._stepping = True
        try:
            with kernels.stepping():
                next(self._decode(self.scheduler, self._compute), None)
        except BaseException:
            self.reset_prefix_cache()  # the cache may list blocks that were never written
            raise
        finally:
            self._stepping = False
            self._drop_aborted()
        return self._collector.take()

    def _compute(self, work: paged.Work) -> Tensor:
        """Run the model, and return the adjusted logits that the scheduler samples from."""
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
            # An interrupted step can leave a sequence that has finished, or a fork that has no
            # token yet. Neither is queued again: the fork's parent will create a new fork.
            is_finished = seq.sample in seq.request.outputs
            is_new_fork = seq.sample > 0 and len(seq.tokens) == len(seq.request.prompt)
            if is_finished or is_new_fork:
                continue
            seq.block_table = []
            seq.num_computed = 0
            seq.status = paged.Status.WAITING
            scheduler.waiting.append(seq)


def _sampling_defaults(config: Config) -> dict[str, Any]:
    """The valid settings in the model's generation_config.json, as SamplingParams keywords."""
    usable = {}
    for name, value in config.sampling_defaults.items():
        setting: dict[str, Any] = {name: value}
        try:
            SamplingParams(**setting)  # built only to validate the value
        except BadInput as error:  # one bad value must not fail every request
            note(f"a setting in the model's generation_config.json is not used: {error}")
        else:
            usable[name] = value
    return usable
