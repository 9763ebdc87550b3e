"""Compute the log-probabilities that `logprobs` and `prompt_logprobs` ask for.

To *score* a token is to compute its log-probability. gains.py scores each generated token with
`score_tokens`. Scoring a prompt needs logits after every token, but an ordinary step computes them
only after each sequence's last token. For such a step, engine.py calls `compute_and_score_prompts`
in place of the ordinary forward pass.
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

# Prompt tokens scored together. Each token's logits span the vocabulary, so this bounds memory.
TOKENS_PER_CHUNK = 128


def score_tokens(
    logits: Tensor, tokens: list[int], num_top: int, tokenizer: Tokenizer
) -> list[Logprobs]:
    """For each row i of `logits`, score `tokens[i]` and the row's `num_top` likeliest tokens."""
    logprobs = logits.float().log_softmax(-1)
    if logprobs.isnan().any():
        raise not_finite()
    chosen = logprobs[range(len(tokens)), tokens]
    top = logprobs.topk(min(num_top, logprobs.shape[1]))

    # Each copy from a GPU has to wait for the GPU, so all the rows are copied together.
    chosen_logprobs = chosen.tolist()
    chosen_ranks = ((logprobs > chosen[:, None]).sum(-1) + 1).tolist()
    top_logprobs = top.values.tolist()
    top_tokens = top.indices.tolist()

    scored = []
    for row, token in enumerate(tokens):
        name = tokenizer.token_name(token)
        entries = {token: Logprob(chosen_logprobs[row], chosen_ranks[row], name)}
        for index, top_token in enumerate(top_tokens[row]):
            if top_token != token:
                entries[top_token] = Logprob(
                    logprob=top_logprobs[row][index],
                    rank=index + 1,
                    decoded_token=tokenizer.token_name(top_token),
                )
        scored.append(entries)
    return scored


def needs_prompt_scores(seq: paged.Sequence) -> bool:
    """Whether the request asked for `prompt_logprobs`, and some prompt tokens are not scored."""
    scored = seq.request.prompt_logprobs
    return scored is not None and len(scored) < len(seq.request.prompt)


def compute_and_score_prompts(run: Run, cache: paged.KVCache, work: paged.Work) -> Tensor:
    """Return the same logits as `cache.compute(work)`, and also score the prompts that need it."""
    batch = paged.Batch(work, run.block_size, run.device)
    # Logits for all of a step's tokens would be huge, so get the hidden states: (tokens, dim).
    headless = replace(run.model, head=torch.nn.Identity())
    every_token = torch.arange(len(batch.ids), device=run.device)
    attend = partial(cache.attend, batch)
    hidden = paged.forward(headless, batch.ids, batch.positions, every_token, attend)

    for (seq, _), rows in zip(work, hidden.split(batch.q_lens), strict=True):
        if needs_prompt_scores(seq):
            _score_prompt(run, seq, rows)
    # This equals `batch.last`, which the script in an older lab folder does not have.
    last_tokens = batch.cu_seqlens_q[1:] - 1
    return run.model.head(hidden[last_tokens])


def _score_prompt(run: Run, seq: paged.Sequence, hidden: Tensor) -> None:
    """Add to the request's `prompt_logprobs`. `hidden` has a row for each of seq's new tokens."""
    request = seq.request
    assert request.params is not None and request.prompt_logprobs is not None
    num_top = request.params.prompt_logprobs or 0

    # hidden[0] belongs to position num_computed, so it predicts the token at the next position.
    first_predicted = seq.num_computed + 1
    end = min(first_predicted + len(hidden), len(request.prompt))
    already_scored = len(request.prompt_logprobs)  # a preempted prompt recomputes scored tokens
    for start in range(already_scored, end, TOKENS_PER_CHUNK):
        stop = min(start + TOKENS_PER_CHUNK, end)
        logits = run.model.head(hidden[start - first_predicted : stop - first_predicted])
        tokens = request.prompt[start:stop]
        request.prompt_logprobs += score_tokens(logits, tokens, num_top, run.tokenizer)
