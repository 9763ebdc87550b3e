"""Turn the bytes of an HTTP body into engine requests, or raise an `ApiError` that says why not.

routes.py calls `parse` on a thread of its own. protocol.py defines the body's fields.
"""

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
    """Return the validated body, and an engine request for each of its prompts."""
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
        # Decode UTF-8, UTF-16 or UTF-32, as json.loads would. The limits are checked on the text
        # first, because json.loads holds the GIL and a costly body would pause every other thread.
        text = data.decode(json.detect_encoding(data))
        check_limits(text, "the body", MAX_CONTAINERS)
        fields = json.loads(text)
    except BadInput as error:
        raise ApiError(400, str(error)) from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    return fields


def _wrong_type(error: ValidationError) -> ApiError:
    """Report the most useful of pydantic's failures.

    For a field with a union type, pydantic reports a failure for each type that it tried, with a
    location such as ("prompt", "list[int]", 3): the field, the type and the index of the bad item.
    """

    def progress(location: tuple[int | str, ...]) -> tuple[int, bool]:
        """The client probably meant the type that failed deepest, or after a list's first item."""
        depth = len(location)
        is_past_first_item = location[-1] != 0
        return depth, is_past_first_item

    closest = max(error.errors(), key=lambda failure: progress(failure["loc"]))
    # Leave the types' names out of the location, so that the example above reads "prompt.3".
    parts = [str(part) for part in closest["loc"]]
    path = [part for part in parts if part != "str" and "[" not in part]
    return ApiError(400, f"{'.'.join(path)}: {closest['msg']}", param=path[0])


def _wrong_value(error: BadInput, schema: type[GenerationRequest]) -> ApiError:
    """Convert a BadInput to a 400. If it names no field of the body, the prompt is at fault."""
    field = error.field if error.field in schema.model_fields else schema.prompt_field
    return ApiError(400, str(error)[:MAX_MESSAGE_CHARS], param=field, code=error.code)
