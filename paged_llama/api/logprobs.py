"""Log-probabilities: of a chosen token, and of every token in a prompt.

An ordinary step computes logits only after each sequence's last token. Scoring a prompt needs
them after every token, so such a step takes a forward pass of its own.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paged_llama import paged
from paged_llama.model.tokenizer import Tokenizer
from paged_llama.request import Logprob, Logprobs
from paged_llama.run import Run
from paged_llama.sampling import not_finite

# Prompt tokens whose logits exist at one time. A row has a number for the whole vocabulary.
SCORED_AT_ONCE = 128


def score_tokens(
    logits: Tensor, tokens: list[int], num_top: int, tokenizer: Tokenizer
) -> list[Logprobs]:
    """For each row of logits, the entries of its token and of the `num_top` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    if logprobs.isnan().any():
        raise not_finite()
    chosen = logprobs[range(len(tokens)), tokens]
    top = logprobs.topk(min(num_top, logprobs.shape[1]))

    # Each tolist waits for a GPU, so each is called once for all the rows.
    chosen_logprobs = chosen.tolist()
    chosen_ranks = ((logprobs > chosen[:, None]).sum(-1) + 1).tolist()
    top_logprobs = top.values.tolist()
    top_tokens = top.indices.tolist()

    scored = []
    for row, token in enumerate(tokens):
        name = tokenizer.token_name(token)
        entries = {token: Logprob(chosen_logprobs[row], chosen_ranks[row], name)}
        for place, other in enumerate(top_tokens[row]):
            if other != token:
                name = tokenizer.token_name(other)
                entries[other] = Logprob(top_logprobs[row][place], place + 1, name)
        scored.append(entries)
    return scored


def needs_prompt_scores(seq: paged.Sequence) -> bool:
    """Whether its request asked for the prompt's log-probabilities, and some are still missing."""
    scored = seq.request.prompt_logprobs
    return scored is not None and len(scored) < len(seq.request.prompt)


def compute_and_score_prompts(run: Run, cache: paged.KVCache, work: paged.Work) -> Tensor:
    """What `cache.compute(work)` returns. On the way, score the prompts that need it."""
    batch = paged.Batch(work, run.block_size, run.device)
    # Stop before the output layer, as logits for all of a step's tokens would be huge.
    headless = replace(run.model, head=torch.nn.Identity())
    every_token = torch.arange(len(batch.ids), device=run.device)
    attend = partial(cache.attend, batch)
    hidden = paged.forward(headless, batch.ids, batch.positions, every_token, attend)

    for (seq, _), rows in zip(work, hidden.split(batch.q_lens), strict=True):
        if needs_prompt_scores(seq):
            _score_prompt(run, seq, rows)
    return run.model.head(hidden[batch.last])


def _score_prompt(run: Run, seq: paged.Sequence, hidden: Tensor) -> None:
    """Add to the request's `prompt_logprobs`. `hidden` has a row for each of seq's new tokens."""
    request = seq.request
    assert request.params is not None and request.prompt_logprobs is not None
    num_top = request.params.prompt_logprobs or 0

    # Row 0 is that of position num_computed, and so predicts the token after it.
    first_predicted = seq.num_computed + 1
    end = min(first_predicted + len(hidden), len(request.prompt))
    already_scored = len(request.prompt_logprobs)  # after a preemption, some rows are repeats
    for start in range(already_scored, end, SCORED_AT_ONCE):
        stop = min(start + SCORED_AT_ONCE, end)
        logits = run.model.head(hidden[start - first_predicted : stop - first_predicted])
        tokens = request.prompt[start:stop]
        request.prompt_logprobs += score_tokens(logits, tokens, num_top, run.tokenizer)
