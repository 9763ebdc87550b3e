"""The command lines of the scripts and the lessons. Nothing here imports torch."""

import argparse
from typing import Any, NoReturn

from paged_llama.errors import BadInput
from paged_llama.options import CHOICES, INCLUDABLE, LOCAL_MODEL, SMALL_MODEL, Options, flag
from paged_llama.sizes import parse_size

# Each option's type (bool for a switch, list for several words), placeholder and help.
_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "model": (
        str,
        "NAME",
        f"Hugging Face name or folder (default: ./{LOCAL_MODEL} if there, else {SMALL_MODEL})",
    ),
    "prompts": (str, "FILE", "JSON, JSON Lines or text; - is stdin (default: the shipped ones)"),
    "prompt": (str, "TEXT", "one request; may be repeated"),
    "max_new_tokens": (int, "N", "for requests that give no max_tokens (default: 256)"),
    "max_seq_len": (int, "N", "prompt plus answer (default: 8192, or the model's if less)"),
    "kv_memory": (parse_size, "SIZE", "the cache's budget (default: 3GB; on CUDA what is free)"),
    "device": (str, "DEVICE", "cpu, cuda or cuda:N (default: CUDA if there is a card)"),
    "dtype": (str, None, "default: bfloat16 on CUDA, float32 on a CPU"),
    "attention": (str, None, "the kernel (default: the fastest that works)"),
    "temperature": (float, "T", "default: 0, which is greedy"),
    "top_p": (float, "P", "sample from the likeliest tokens that add up to P (default: 1)"),
    "seed": (int, "N", "default: 0"),
    "ignore_eos": (bool, None, "always produce the full number of tokens"),
    "json": (bool, None, "print one JSON object and nothing else"),
    "block_size": (int, "N", "tokens in a block (default: 16; 256 with flash-attn)"),
    "num_blocks": (int, "N", "the pool's size, instead of --kv-memory"),
    "max_running": (int, "N", "most sequences at once (default: no limit)"),
    "max_batch_tokens": (int, "N", "most tokens computed in one step (default: 1024)"),
    "no_prefix_cache": (bool, None, "do not share the blocks of prompts that begin alike"),
    "samples": (int, "N", "answers for each request (default: 1)"),
    "width": (int, "N", "beams for each request (default: 4)"),
    "length_penalty": (float, "X", "score = log-probability / length ** X (default: 1)"),
    "to": (str, None, "where preempted blocks go (default: ram)"),
    "swap_blocks": (int, "N", "the swap space's size (default: as large as the pool)"),
    "out": (str, "FILE.html", "where to write the page (default: replay.html)"),
    "plot": (str, "FILE.png", "also draw the figure"),
    "include": (list, "LESSON", f"more columns: {', '.join(INCLUDABLE)} or both"),
    "preset": (str, None, "the model and card to imitate (default: opt-13b)"),
    "lengths": (str, "FILE.csv", "prompt_tokens,output_tokens (default: ShareGPT's)"),
}
_MODEL = "model prompts prompt max_new_tokens max_seq_len kv_memory device dtype attention"
_GREEDY = f"{_MODEL} ignore_eos json"
_POOL = "block_size num_blocks max_running max_batch_tokens no_prefix_cache"
_NAIVE = f"{_GREEDY} temperature top_p seed"
_PAGED = f"{_NAIVE} {_POOL} samples"

# Each command's description and options.
SCRIPTS = {
    "naive": ("Llama 3 batch decoding with one preallocated slab of KV cache", _NAIVE),
    "paged": ("Llama 3 batch decoding with PagedAttention", _PAGED),
}
LESSONS = {
    "beam": ("beam search on shared blocks", f"{_GREEDY} {_POOL} width length_penalty"),
    "swap": ("preempt to RAM or disk instead of recomputing", f"{_PAGED} to swap_blocks"),
    "int8": ("pages of 8-bit keys and values", _PAGED),
    "vattention": ("a contiguous cache whose pages arrive as they are written", _NAIVE),
    "watch": ("the pool, live in the terminal", _PAGED),
    "replay": ("record a run as a web page to step through", f"{_PAGED} out"),
    "compare": ("the caches side by side on the same requests", f"{_NAIVE} {_POOL} include plot"),
    "simulate": ("the paper's memory figures, no model", "preset lengths block_size plot json"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)  # one line, where argparse would print the whole usage


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _add_options(parser: argparse.ArgumentParser, names: str) -> None:
    parser.argument_default = argparse.SUPPRESS  # the defaults are those of Options
    if "prompts" in names:
        text = "requests, all submitted at once (default: 4, or one for each --prompt)"
        parser.add_argument("count", metavar="N", type=int, nargs="?", default=None, help=text)
    for name in names.split():
        kind, metavar, text = _OPTIONS[name]
        if name == "no_prefix_cache":
            parser.add_argument(flag(name), dest="prefix_cache", action="store_false", help=text)
        elif kind is bool:
            parser.add_argument(flag(name), action="store_true", help=text)
        elif kind is list:
            parser.add_argument(flag(name), action="extend", nargs="+", metavar=metavar, help=text)
        else:
            parser.add_argument(
                flag(name),
                action="append" if name == "prompt" else "store",
                type=_size if kind is parse_size else kind,
                choices=CHOICES.get(name),
                metavar=metavar,
                help=text,
            )


def parse_script(script: str, argv: list[str] | None = None) -> Options:
    description, names = SCRIPTS[script]
    parser = _Parser(description=description, allow_abbrev=False)
    _add_options(parser, names)
    return Options(**vars(parser.parse_args(argv)))


def parse_lesson(argv: list[str] | None = None) -> tuple[str, Options]:
    parser = _Parser(prog="paged-llama", description="Further lessons on the paged KV cache")
    lessons = parser.add_subparsers(dest="lesson", required=True)
    for lesson, (text, names) in LESSONS.items():
        own = lessons.add_parser(lesson, help=text, description=text, allow_abbrev=False)
        _add_options(own, names)
    given = vars(parser.parse_args(argv))
    lesson = given.pop("lesson")
    return lesson, Options(**given, given=frozenset(given))
