"""One scheduler that lives as long as the model. Requests join and leave between its steps."""

import random
import warnings
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.api import inputs
from paged_llama.base.errors import BadInput, keywords
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.model.workload import RequestMaker, Text
from paged_llama.paged import Sequence, Status
from paged_llama.request import Logprob, Logprobs, Request
from paged_llama.run import Run
from paged_llama.sampling import not_finite
from paged_llama.sampling_params import SamplingParams

# The settings that the Python API knows by vLLM's names.
KEYWORDS = {
    "max_seq_len": "max_model_len",
    "max_running": "max_num_seqs",
    "max_batch_tokens": "max_num_batched_tokens",
}
_SCORED_AT_ONCE = 128  # prompt tokens


@dataclass
class Gain:
    """What one of a request's answers gained in a step."""

    request: Request
    sample: int
    token_ids: list[int]
    text: str  # never half a character, or a part of a stop string
    finish_reason: str | None  # "stop" or "length" with the answer's last gain
    logprobs: list[Logprobs] | None = None  # for each new token, if the request asked
    offset: int = 0  # where in the answer's text the new tokens begin


def adjusted(row: Tensor, params: SamplingParams, tokens: list[int], prompt_length: int) -> Tensor:
    """A row of logits with the bias and then the penalties applied, in vLLM's order."""
    row = row.to(torch.float32, copy=True)
    if bias := params.biases:
        row[list(bias)] += row.new_tensor(list(bias.values()))
    if params.repetition_penalty != 1:  # for any token in the prompt or the answer
        seen, factor = list(set(tokens)), params.repetition_penalty
        row[seen] = torch.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
    if params.presence_penalty or params.frequency_penalty:  # for those in the answer
        answer = torch.tensor(tokens[prompt_length:], dtype=torch.long, device=row.device)
        used, counts = answer.unique(return_counts=True)
        row[used] -= params.presence_penalty + params.frequency_penalty * counts
    return row


def logprobs(logits: Tensor, chosen: list[int], top: int, tokenizer: Tokenizer) -> list[Logprobs]:
    """For each row, its chosen token and then the `top` likeliest."""
    scores = logits.float().log_softmax(-1)
    if scores.isnan().any():
        raise not_finite()
    own = scores[range(len(chosen)), chosen]
    ranks = (scores > own[:, None]).sum(-1) + 1
    best, ids = scores.topk(min(top, scores.shape[1]))
    rows = zip(chosen, own.tolist(), ranks.tolist(), ids.tolist(), best.tolist(), strict=True)
    found = []
    for token, score, rank, others, their_scores in rows:
        entries = {token: Logprob(score, rank, tokenizer.token_name(token))}
        for place, (other, value) in enumerate(zip(others, their_scores, strict=True), 1):
            entries.setdefault(other, Logprob(value, place, tokenizer.token_name(other)))
        found.append(entries)
    return found


def _unscored(seq: Sequence) -> bool:
    """Whether it still owes log-probabilities of its prompt."""
    scored = seq.request.prompt_logprobs
    return scored is not None and len(scored) < len(seq.request.prompt)


class _Blocks(paged.BlockManager):
    def cached_prefix(self, seq: Sequence) -> list[int]:
        """A hit would skip the very logits that score the prompt."""
        return [] if _unscored(seq) else super().cached_prefix(seq)


class _Scheduler(paged.Scheduler):
    """Adjusts the logits of those who ask, and notes what each sequence gains."""

    def __init__(self, blocks: paged.BlockPool, run: Run) -> None:
        super().__init__(blocks, run.options.max_batch_tokens, run.options.max_running)
        self.tokenizer = run.tokenizer
        self.gains: list[Gain] = []

    def extend(self, ready: dict[Sequence, int], logits: Tensor) -> None:
        raw = logits
        for seq, row in ready.items():
            if (params := seq.request.params) and params.adjusts_logits:
                logits = raw.to(torch.float32, copy=True) if logits is raw else logits
                logits[row] = adjusted(raw[row], params, seq.tokens, len(seq.request.prompt))
        try:
            super().extend(ready, logits)  # which adds the forks to `ready`
        finally:  # an interrupt may leave only some of them with their new token
            self.note({s: row for s, row in ready.items() if len(s.tokens) > s.num_computed}, raw)

    def note(self, extended: dict[Sequence, int], raw: Tensor) -> None:
        for seq, row in extended.items():
            request, new = seq.request, seq.tokens[-1:]
            text, output = request.texts[seq.sample], request.outputs.get(seq.sample)
            reason = output.finish_reason if output else None
            gain = Gain(request, seq.sample, new, text.take(), reason)
            gain.offset = text.length if new[0] in request.stop_tokens else text.offset
            if request.params and (top := request.params.logprobs) is not None:
                gain.logprobs = logprobs(raw[row][None], new, top, self.tokenizer)
            self.gains.append(gain)


class Engine:
    """`add`, `abort` and `step` are for one thread at a time. Any thread may call `prepare`."""

    def __init__(self, run: Run, seed: int = 0) -> None:
        run.warm_up(paged.forward)
        self.run, self.cache, self._seeds = run, paged.KVCache(run), random.Random(seed)
        self.blocks = self._empty_pool()
        self.scheduler = _Scheduler(self.blocks, run)
        # The longest prompt and answer that fit. The last token needs no slot.
        self.max_model_len = min(run.max_seq_len, run.num_blocks * run.block_size + 1)
        self._maker = RequestMaker(run.tokenizer, run.config, self.max_model_len)
        self._stepping = False
        self._aborted: set[Request] = set()

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do."""
        return bool(self.scheduler.waiting or self.scheduler.running or self.scheduler.gains)

    def prepare(
        self, prompt: inputs.Input, params: SamplingParams | None = None, number: int = 1
    ) -> Request:
        """Tokenize and check a prompt. One that can never be answered raises ValueError."""
        params = params or SamplingParams()
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        params = replace(params, seed=seed)  # which checks it again, in case it was changed
        try:
            parsed, salt = inputs.parse(prompt)
        except BadInput as error:
            raise BadInput(f"prompt {number}: {error}") from None
        with keywords(KEYWORDS):
            request = self._maker.make(parsed, number, params)
        if request.error:
            needed, has = self.blocks.blocks_for(len(request.prompt)), self.blocks.num_blocks
            pool = f"; it needs {needed} blocks and the pool has {has}" if needed > has else ""
            raise BadInput(f"prompt {number}: {request.error}{pool}")
        if (token := max(params.biases, default=0)) >= self.run.config.vocab:
            raise BadInput(f"logit_bias has the token id {token}, outside the model's vocabulary")
        request.params, request.cache_salt = params, salt
        request.prompt_logprobs = None if params.prompt_logprobs is None else [None]
        unparsed = isinstance(parsed, Text) and not parsed.parse_special
        if unparsed and self.run.tokenizer.has_controls(request.text):
            way = 'to parse them, pass {"prompt": text, "parse_special": True}'
            warnings.warn(f"control tokens in a prompt stay text; {way}", stacklevel=2)
        return request

    def add(self, prompt: Request | inputs.Input, params: SamplingParams | None = None) -> Request:
        """Queue a prompt, or a request from `prepare`. It can join the batch at the next step."""
        request = prompt if isinstance(prompt, Request) else self.prepare(prompt, params)
        request.decode = self.run.tokenizer.joined_bytes
        self.scheduler.add(request)
        if request.error:
            raise BadInput(request.error)
        return request

    def abort(self, *requests: Request) -> None:
        """Drop these, whether waiting, running, preempted or finished, and free their blocks."""
        self._aborted.update(requests)
        if self._stepping or not self._aborted:  # a dropped stream can be collected in mid-step
            return
        scheduler, gone, self._aborted = self.scheduler, self._aborted, set()
        scheduler.waiting = deque(seq for seq in scheduler.waiting if seq.request not in gone)
        scheduler.gains = [gain for gain in scheduler.gains if gain.request not in gone]
        for seq in [seq for seq in scheduler.running if seq.request in gone]:
            scheduler.stop(seq)

    def step(self) -> list[Gain]:
        """One forward pass. After an exception the engine is sound, with its pool emptied."""
        self._stepping = True
        try:
            with self.run.stepping():
                next(paged.decode(self.scheduler, self._compute), None)
        except BaseException:  # blocks may be in the prefix cache that were never written
            self.reset_prefix_cache()
            raise
        finally:
            self._stepping = False
            self.abort()
        gains, self.scheduler.gains = self.scheduler.gains, []
        return gains

    def reset_prefix_cache(self) -> None:
        """Start again from an empty pool. Unfinished sequences recompute their tokens."""
        scheduler = self.scheduler
        self.blocks = scheduler.blocks = self._empty_pool()
        live = [*scheduler.running, *scheduler.waiting]
        # A fork that has no token yet will be made again by its parent.
        live = [seq for seq in live if not seq.sample or len(seq.tokens) > len(seq.request.prompt)]
        for seq in live:
            seq.block_table, seq.num_computed, seq.status = [], 0, Status.WAITING
        scheduler.running, scheduler.waiting = [], deque(live)

    def _empty_pool(self) -> paged.BlockManager:
        size = self.run.num_blocks, self.run.block_size
        return _Blocks(*size, self.run.options.prefix_cache, self.cache.copy)

    def _compute(self, work: paged.Work) -> Tensor:
        """KVCache.compute, which also scores the prompts of those who ask."""
        if not any(_unscored(seq) for seq, _ in work):
            return self.cache.compute(work)
        batch, model = paged.Batch(work, self.run.block_size, self.run.device), self.run.model
        # Stop before the output layer, as logits for a whole step's tokens would be huge.
        headless = replace(model, head=cast(Any, torch.nn.Identity()))
        every = torch.arange(len(batch.ids), device=self.run.device)
        attend = partial(self.cache.attend, batch)
        hidden = paged.forward(headless, batch.ids, batch.positions, every, attend)
        for (seq, _), rows in zip(work, hidden.split(batch.q_lens), strict=True):
            self._score(seq, rows)
        return model.head(hidden[batch.cu_seqlens_q[1:] - 1])

    def _score(self, seq: Sequence, hidden: Tensor) -> None:
        """Position p predicts token p + 1. After a preemption, some are scored already."""
        request, scored = seq.request, seq.request.prompt_logprobs
        if scored is None or not request.params:
            return
        top = request.params.prompt_logprobs or 0
        end = min(seq.num_computed + len(hidden) + 1, len(request.prompt))
        while tokens := request.prompt[len(scored) : min(len(scored) + _SCORED_AT_ONCE, end)]:
            rows = hidden[len(scored) - 1 - seq.num_computed :][: len(tokens)]
            scored += logprobs(self.run.model.head(rows), tokens, top, self.run.tokenizer)
