"""The run that `replay` records when it is given no prompts.

The requests are short enough to read, and the pool is small enough to cause a preemption. The
settings here are only defaults: a flag on the command line overrides them.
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
NAIVE_ROWS = 2  # the pool gets as much memory as this many sequences take in llama3-naive.py


@dataclass(frozen=True)
class Example:
    """A text to continue. It gets no chat template, so that every slot holds a word."""

    text: str
    new_tokens: int
    samples: int = 1


EXAMPLES = {  # by the value of --lesson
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
    # These two kernels cannot use such small blocks, so they keep their default block size.
    block_size = None if args.attention in ("flash", "varlen") else BLOCK_SIZE
    options = options_from(args, ignore_eos=True, temperature=TEMPERATURE, block_size=block_size)
    pool_size_given = bool(options.num_blocks or options.kv_memory)

    # The pool's size depends on the prompts' lengths, but the tokenizer comes with the Run. So
    # prepare a Run with a pool of one block, and set the real size below.
    provisional = options if pool_size_given else replace(options, num_blocks=1)
    run = prepare(provisional, with_prompts=False)
    requests = make_requests(run, args)

    # The context is the longest request, rounded up to a power of two.
    longest = max(len(request.prompt) + request.max_tokens for request in requests)
    context = min(2 ** math.ceil(math.log2(longest)), run.max_seq_len)
    run = replace(run, requests=requests, max_seq_len=options.max_seq_len or context)
    if pool_size_given:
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
