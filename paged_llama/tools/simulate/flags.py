"""The flags of `simulate`. Nothing here imports torch, so --help is quick."""

import re
from argparse import ArgumentParser, ArgumentTypeError

from paged_llama.base import limits
from paged_llama.cli import values
from paged_llama.options import DTYPES
from paged_llama.prompts.traces import TIME_UNITS
from paged_llama.tools.simulate.cards import CARDS, MOST_GPUS
from paged_llama.tools.simulate.presets import PRESETS


def add_flags(parser: ArgumentParser) -> None:
    _add_question_flags(parser)
    _add_request_flags(parser)
    _add_model_flags(parser)
    _add_gpu_flags(parser)
    _add_scheduler_flags(parser)
    _add_output_flags(parser)


def _add_question_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("other questions than where the memory goes")
    group.add_argument(
        "--chat-tokens",
        type=values.whole(),
        metavar="N",
        help="only work out how many chats of N tokens fit",
    )
    group.add_argument(
        "--scripts",
        action="store_true",
        help="what the naive and paged scripts would print (default: for Llama 3 8B on 24 GB)",
    )
    group.add_argument(
        "--rate",
        dest="rates",
        type=values.rate,
        action="extend",
        nargs="+",
        default=[],
        metavar="R",
        help="the latencies if requests arrive at random, at R requests/s",
    )
    group.add_argument(
        "--trace-times",
        action="store_true",
        help="the latencies if requests arrive at the times in --lengths",
    )


def _add_request_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("requests")
    group.add_argument(
        "count",
        type=values.request_count,
        nargs="?",
        metavar="N",
        help="requests (default: enough to keep the pool full; 49 with --scripts)",
    )
    group.add_argument("--lengths", metavar="FILE", help="a trace (default: ShareGPT's lengths)")
    group.add_argument(
        "--time-unit",
        choices=TIME_UNITS,
        help="what the numbers in a trace's timestamp column count",
    )
    group.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the arrivals with --rate (default: 0)"
    )


def _add_model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--preset", choices=PRESETS, help="a model and a GPU (default: opt-13b)")
    group.add_argument(
        "--model",
        metavar="NAME",
        help="a name like llama3-70b, a Hugging Face name, or a config.json",
    )
    group.add_argument(
        "--weight-memory",
        type=values.size,
        metavar="SIZE",
        help="the weights' size (default: counted, or that of their files)",
    )
    group.add_argument("--dtype", choices=DTYPES, default="auto", help="default: bfloat16")
    group.add_argument(
        "--kv-dtype",
        choices=(*DTYPES, "fp8"),
        default="auto",
        help="the cache's number type (default: as --dtype)",
    )
    group.add_argument(
        "--max-seq-len",
        type=values.whole(2),
        metavar="N",
        help="cut a prompt plus its answer to N tokens (default: 8192, or what a trace needs)",
    )


def _add_gpu_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("memory and GPUs")
    group.add_argument(
        "--kv-memory",
        type=values.size,
        metavar="SIZE",
        help="the whole cache (default: what the GPUs leave; else the preset's, or 3GB)",
    )
    group.add_argument("--gpu", choices=CARDS, help="a card's memory, bandwidth and peak")
    group.add_argument(
        "--gpus",
        type=values.whole(1, MOST_GPUS),
        default=1,
        metavar="N",
        help="GPUs that share the model (default: 1)",
    )
    group.add_argument(
        "--gpu-memory",
        type=card_size,
        metavar="SIZE",
        help="of each GPU; as on a card's label, 80GB is 80GiB (default: --gpu's)",
    )
    group.add_argument(
        "--gpu-memory-utilization",
        type=values.between(0.001, 1),
        metavar="F",
        help="the share of each GPU's memory to use (default: 0.9, as in vLLM)",
    )
    group.add_argument(
        "--bandwidth",
        type=values.between(0.001, 1_000_000),
        metavar="X",
        help="of each GPU, in GB/s (default: --gpu's, or the preset's)",
    )
    group.add_argument(
        "--peak",
        type=values.between(0.001, 1_000_000),
        metavar="X",
        help="of each GPU, in TFLOP/s (default: --gpu's, or the preset's)",
    )


def _add_scheduler_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the paged policy")
    group.add_argument(
        "--block-size",
        type=values.whole(1, limits.MAX_BLOCK_SIZE),
        metavar="N",
        help="tokens in a block (default: 16)",
    )
    group.add_argument(
        "--max-batch-tokens",
        dest="token_budgets",
        type=values.whole(),
        action="extend",
        nargs="+",
        default=[],
        metavar="N",
        help="most tokens in a step; give several to compare them (default: no limit)",
    )
    group.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="a preempted sequence computes all its tokens again, as in the paper",
    )
    group.add_argument(
        "--watermark",
        type=watermark,
        default=0.0,
        metavar="F",
        help="admit a request only if this fraction of the pool stays free (default: 0)",
    )
    group.add_argument(
        "--victim",
        choices=("youngest", "oldest", "largest", "smallest"),
        help="who is preempted (default: as the script decides)",
    )
    group.add_argument(
        "--scheduler",
        dest="schedulers",
        action="append",
        default=[],
        metavar="FILE.py:Class",
        help="also run this subclass of paged.Scheduler, or MODULE:Class; repeatable",
    )


def _add_output_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("--plot", metavar="FILE.png", help="also draw the figure")
    group.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def card_size(text: str) -> int:
    """Memory chips come in powers of two, so a card that is sold as 80 GB has 80 GiB."""
    values.size(text)  # Validate the text as typed, so that an error does not quote our rewrite.
    return values.size(re.sub(r"gb?\s*$", "GiB", text, flags=re.IGNORECASE))


def watermark(text: str) -> float:
    if not 0 <= float(text) < 1:  # NaN fails this too
        raise ArgumentTypeError(f"must be a fraction from 0 to below 1, such as 0.05, not {text}")
    return float(text)
