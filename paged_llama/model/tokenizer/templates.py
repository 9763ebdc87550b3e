"""Chat templates: the Jinja programs that turn a conversation into one text for the model.

Each model ships its own template, written for transformers. This file gives a template the same
environment as transformers does. `Tokenizer.chat` in base.py renders it.
"""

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
        """Compile the template.

        `token_names` become variables, such as `eos_token`. `description` begins error messages.
        """
        self.description = description
        self.defaults = {**token_names, "add_generation_prompt": True}
        # Jinja does not know the generation tag. A bare {% with %} block has no effect either.
        source = _GENERATION_TAG.sub(r"\1with", source)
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
        """Fail on a forbidden attribute. By default, Jinja would render it as an empty string."""
        raise SecurityError(f"it asks for the attribute {attribute!r}")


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
    """Replaces Jinja's `tojson` filter, which escapes the text for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
