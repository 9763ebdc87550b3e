"""Chat templates: the Jinja programs that lay a conversation out as one text for the model."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paged_llama.base.errors import BadInput, first_line

# transformers' {% generation %} tag marks the assistant's words for training, and adds no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, token_names: Mapping[str, str], description: str) -> None:
        """`token_names` spell such variables as `eos_token`. `description` is for messages."""
        self.description = description
        self.defaults = {**token_names, "add_generation_prompt": True}
        source = _GENERATION_TAG.sub(r"\1with", source)  # Jinja's own tag that does nothing
        self.template = _environment().from_string(source)

    def render(self, variables: Mapping[str, object]) -> str:
        try:
            return self.template.render({**self.defaults, **variables})
        except SecurityError as error:
            cause = f"reaches outside its sandbox ({first_line(error)})"
            raise BadInput(f"{self.description} {cause}") from error
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadInput(f"{self.description} failed ({first_line(error)})") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """A template comes with a download, so it must not be able to run code of its choice."""

    def unsafe_undefined(self, obj: object, attribute: str) -> NoReturn:
        raise SecurityError(f"it asks for the attribute {attribute!r}")  # Jinja would stay silent


def _environment() -> _Sandbox:
    """Jinja with the settings, variables and filters that transformers gives to a template."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    sandbox.globals.update(
        tools=None,
        documents=None,
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
    )
    sandbox.filters["tojson"] = _to_json
    return sandbox


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
