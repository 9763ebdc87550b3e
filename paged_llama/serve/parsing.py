"""From the bytes of a request's body to the engine's requests, or else to a 400 that says why."""

import json

from pydantic import ValidationError

from paged_llama.api.engine import Engine
from paged_llama.base.errors import BadInput
from paged_llama.prompts.json_values import check_limits
from paged_llama.request import Request
from paged_llama.serve.errors import ApiError, model_not_found
from paged_llama.serve.protocol import GenerationRequest

MAX_CONTAINERS = 20_000  # lists and objects in one body
MAX_MESSAGE_CHARS = 500  # an error's message may quote what the client sent


def parse(
    data: bytes, schema: type[GenerationRequest], engine: Engine, model_name: str
) -> tuple[GenerationRequest, list[Request]]:
    """The body's fields, and a request for each of its prompts."""
    try:
        body = schema.model_validate(_load_json(data))
    except ValidationError as error:
        raise _wrong_type(error) from None
    if body.model and body.model != model_name:
        raise model_not_found(body.model, model_name)
    try:
        return body, body.prepare(engine)
    except BadInput as error:
        raise _wrong_value(error, schema) from None


def _load_json(data: bytes) -> dict[str, object]:
    try:
        text = data.decode("utf-8-sig")
        # json.loads holds the interpreter's lock, so a costly body would stop every other thread.
        check_limits(text, "the body", MAX_CONTAINERS)
        fields = json.loads(text)
    except BadInput as error:
        raise ApiError(400, str(error)) from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8 ({error})") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return fields


def _wrong_type(error: ValidationError) -> ApiError:
    """Pydantic reports a failure for each type that a field may have. Pick the most useful."""

    def progress(location: tuple[int | str, ...]) -> tuple[int, bool]:
        """A type that failed deeper in the value, or after a list's first item, came closer."""
        return len(location), location[-1] != 0

    closest = max(error.errors(), key=lambda failure: progress(failure["loc"]))
    # A location such as ("prompt", "list[int]", 3) names the type that was tried. Leave that out.
    parts = [str(part) for part in closest["loc"]]
    path = [part for part in parts if part != "str" and "[" not in part]
    return ApiError(400, f"{'.'.join(path)}: {closest['msg']}", param=path[0])


def _wrong_value(error: BadInput, schema: type[GenerationRequest]) -> ApiError:
    """An error that names none of the request's fields is about the prompt."""
    field = error.field if error.field in schema.model_fields else schema.prompt_field
    return ApiError(400, str(error)[:MAX_MESSAGE_CHARS], param=field, code=error.code)
