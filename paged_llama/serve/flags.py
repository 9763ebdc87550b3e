"""The command-line flags of `serve`, and the `ServerSettings` that command.py builds from them."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from paged_llama.cli import flags, values


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The HTTP settings. The settings of the model and the pool are in `Options`."""

    model_name: str  # what clients call the model
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    max_waiting: int = 1024
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the server")
    group.add_argument(
        "--host",
        type=_not_empty,
        default=ServerSettings.host,
        help="the address to listen on (default: %(default)s)",
    )
    group.add_argument(
        "--port",
        type=values.whole(0, 65535),
        default=ServerSettings.port,
        metavar="N",
        help="0 takes any that is free (default: %(default)s)",
    )
    group.add_argument(
        "--api-key", type=_not_empty, metavar="KEY", help="require this key under /v1"
    )
    group.add_argument(
        "--served-model-name",
        type=_not_empty,
        metavar="NAME",
        help="the name that clients use (default: as --model)",
    )
    group.add_argument(
        "--max-waiting",
        type=values.whole(1),
        default=ServerSettings.max_waiting,
        metavar="N",
        help="answer 503 while so many prompts wait (default: %(default)s)",
    )
    group.add_argument(
        "--allowed-origins",
        type=_origin,
        action="extend",
        nargs="+",
        default=[],
        metavar="URL",
        help="web pages that may call it, such as http://localhost:3000",
    )
    group.add_argument(
        "--allowed-hosts",
        type=_host_name,
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="further names that it answers to, as behind a proxy",
    )
    group.add_argument(
        "--seed", type=int, default=0, metavar="N", help="for requests that bring none (default: 0)"
    )
    flags.add_model_flags(parser)
    flags.add_pool_flags(parser)


def settings_from(args: argparse.Namespace, model: str) -> ServerSettings:
    return ServerSettings(
        model_name=args.served_model_name or model,
        host=args.host,
        port=args.port,
        api_key=args.api_key,
        max_waiting=args.max_waiting,
        allowed_origins=args.allowed_origins,
        allowed_hosts=args.allowed_hosts,
    )


def _not_empty(text: str) -> str:
    """Refuse "", as an unset shell variable gives. An empty --host would mean every interface."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _origin(text: str) -> str:
    """Accept * or an origin as a browser sends it: scheme://host[:port], lower case, no path."""
    if not re.fullmatch(r"\*|[a-z-]+://[a-z\d_.:\[\]-]+", text):
        message = f"it takes * or origins such as http://localhost:3000, not {text!r}"
        raise argparse.ArgumentTypeError(message)
    return text


def _host_name(text: str) -> str:
    if not re.fullmatch(r"\*|[\w-]+(\.[\w-]+)*", text, re.ASCII):
        message = f"it takes * or names such as llm.example.com, with no port, not {text!r}"
        raise argparse.ArgumentTypeError(message)
    return text
