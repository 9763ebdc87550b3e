"""The flags that several commands share, in the groups that --help shows.

Each flag sets the `Options` field of the same name. A flag that is not given is None, and the
field then keeps its default. `Options` checks the ranges.
"""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any, NoReturn

from paged_llama.base.errors import BadInput
from paged_llama.cli import values
from paged_llama.options import DTYPES, KERNELS, LOCAL_MODEL, QUANTIZATIONS, SMALL_MODEL, Options


class Parser(ArgumentParser):
    """Reports a bad flag as a one-line BadInput, where argparse would print the whole usage."""

    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def options_from(args: Namespace, **defaults: Any) -> Options:
    """Build `Options` from parsed flags. `defaults` apply to flags that are not given."""
    settings = dict(defaults)
    for field in fields(Options):
        value = getattr(args, field.name, None)
        if value is not None:
            settings[field.name] = value
    return Options(**settings)


def add_naive_flags(parser: ArgumentParser) -> None:
    add_request_flags(parser)
    add_model_flags(parser)
    add_sampling_flags(parser)
    add_output_flags(parser)


def add_paged_flags(parser: ArgumentParser) -> None:
    add_request_flags(parser)
    add_model_flags(parser)
    add_pool_flags(parser)
    add_sampling_flags(parser, samples=True)
    add_output_flags(parser)


def add_request_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    group.add_argument(
        "count",
        type=values.request_count,
        nargs="?",
        metavar="N",
        help="requests, all submitted at once (default: 4, or one for each --prompt)",
    )
    group.add_argument("--prompt", action="append", metavar="TEXT", help="one request; repeatable")
    group.add_argument(
        "--prompts",
        metavar="FILE",
        help="JSON, JSON Lines, CSV or text; - is standard input (default: the shipped prompts)",
    )
    group.add_argument("--prompt-field", metavar="NAME", help="the key or column with the prompt")
    group.add_argument(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="for requests that give no max_tokens (default: 256)",
    )
    group.add_argument(
        "--ignore-eos",
        action="store_true",
        default=None,
        help="always produce the full number of tokens",
    )


def add_model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model and memory")
    group.add_argument(
        "--model",
        metavar="NAME",
        help=f"Hugging Face name or folder (default: ./{LOCAL_MODEL} if there, else {SMALL_MODEL})",
    )
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA if there is a GPU)")
    group.add_argument("--dtype", choices=DTYPES, help="default: float32; bfloat16 on a GPU")
    group.add_argument(
        "--quantization",
        choices=QUANTIZATIONS,
        help="store the weights in 8 bits, on a CPU (default: exact weights)",
    )
    group.add_argument(
        "--attention", choices=("auto", *KERNELS), help="the kernel (default: the fastest)"
    )
    group.add_argument(
        "--max-seq-len", type=int, metavar="N", help="prompt plus answer (default: at most 8192)"
    )
    group.add_argument(
        "--kv-memory",
        type=values.size,
        metavar="SIZE",
        help="the KV cache's budget (default: 3GB; on a GPU what is free)",
    )


def add_pool_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("blocks and scheduling")
    group.add_argument(
        "--block-size",
        type=int,
        metavar="N",
        help="tokens in a block (default: 16; 256 with flash-attn)",
    )
    group.add_argument("--num-blocks", type=int, metavar="N", help="instead of --kv-memory")
    group.add_argument(
        "--max-running", type=int, metavar="N", help="most sequences at once (default: no limit)"
    )
    group.add_argument(
        "--max-batch-tokens",
        type=int,
        metavar="N",
        help="most tokens computed in one step (default: 1024)",
    )
    group.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        default=None,
        help="do not share the beginnings of prompts",
    )


def add_sampling_flags(parser: ArgumentParser, samples: bool = False) -> None:
    group = parser.add_argument_group("sampling")
    group.add_argument("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    group.add_argument(
        "--top-k", type=int, metavar="N", help="sample from the N likeliest tokens (default: all)"
    )
    group.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest that add up to P"
    )
    group.add_argument("--seed", type=int, metavar="N", help="default: 0")
    group.add_argument(
        "--stop", action="append", metavar="TEXT", help="end an answer at this text; repeatable"
    )
    if samples:
        group.add_argument(
            "--samples", type=int, metavar="N", help="answers for each request (default: 1)"
        )


def add_output_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "--show", type=int, metavar="N", help="print only the first N answers (default: all)"
    )
    group.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_compile_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--compile",
        action="store_true",
        help="fuse `forward`'s small operations with torch.compile: a little faster for one "
        "request, after a minute or two of compiling (CPU; needs a C++ compiler)",
    )
