"""The run that is recorded when no prompts are asked for: small enough to read, and tight enough
to preempt. A flag that the user gives replaces its value here.
"""

import argparse
import math
from dataclasses import dataclass, replace

from paged_llama.cli.flags import options_from
from paged_llama.model.workload import RequestMaker, Text
from paged_llama.request import Request
from paged_llama.run import Run, prepare

BLOCK_SIZE = 4
WINDOW_BLOCKS = 3
TEMPERATURE = 0.7  # at 0, the samples of a request would all be the same
NAIVE_ROWS = 2  # the memory holds so many full rows of the naive slab


@dataclass(frozen=True)
class Example:
    """A text to continue. It gets no chat template, so that every slot holds a word."""

    text: str
    new_tokens: int
    samples: int = 1


EXAMPLES = {  # by lesson
    None: [
        Example("Once upon a time, there was a little robot who", 14, samples=2),
        Example("Once upon a time, there was a dragon", 10),
        Example("The sky is blue because", 12),
        Example("To make good tea, first", 12),
    ],
    "speculate": [Example("The cat sat on the mat. The dog sat on the rug.", 18)],
    "window": [
        Example("Once upon a time", 28),
        Example("To make tea, first", 24),
        Example("The sky is", 24),
    ],
}


def prepare_demo(args: argparse.Namespace) -> Run:
    # flash-attn and its like have a block size of their own.
    block_size = None if args.attention in ("flash", "varlen") else BLOCK_SIZE
    options = options_from(args, ignore_eos=True, temperature=TEMPERATURE, block_size=block_size)
    is_sized = bool(options.num_blocks or options.kv_memory)

    # The pool's size depends on the prompts' lengths, which take the run's tokenizer to find.
    provisional = options if is_sized else replace(options, num_blocks=1)
    run = prepare(provisional, with_prompts=False)
    requests = make_requests(run, args)

    longest = max(len(request.prompt) + request.max_tokens for request in requests)
    context = min(2 ** math.ceil(math.log2(longest)), run.max_seq_len)
    run = replace(run, requests=requests, max_seq_len=options.max_seq_len or context)
    if is_sized:
        return run
    num_blocks = NAIVE_ROWS * math.ceil(context / run.block_size)
    kv_memory = num_blocks * run.block_size * run.kv_bytes_per_token
    return replace(run, options=replace(options, num_blocks=num_blocks), kv_memory=kv_memory)


def make_requests(run: Run, args: argparse.Namespace) -> list[Request]:
    maker = RequestMaker(run.tokenizer, run.config, run.max_seq_len)
    requests = []
    for number, example in enumerate(EXAMPLES[args.lesson], 1):
        sampling = replace(
            run.options.sampling,
            max_tokens=args.max_new_tokens or example.new_tokens,
            n=args.samples or example.samples,
        )
        requests.append(maker.make(Text(example.text), number, sampling))
    return requests
