"""HTTP errors in OpenAI's format. routes.py catches each `ApiError` and sends it to the client."""

import json

from starlette.responses import Response


class ApiError(Exception):
    """An error with its HTTP status.

    The openai client retries after a 5xx, so a request that can never succeed must get a 4xx.
    """

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request's field that is at fault
        self.code = code  # for programs to match on, such as "context_length_exceeded"

    def to_json(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": details})

    def to_response(self) -> Response:
        return Response(self.to_json(), self.status, media_type="application/json")


def model_not_found(asked: str, served: str) -> ApiError:
    asked = asked[:200]  # do not echo a huge name
    message = f"the model {asked!r} is not served here, only {served!r}"
    return ApiError(404, message, param="model", code="model_not_found")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def client_hung_up() -> ApiError:
    """Ends the work on a request whose client has disconnected. 499 is nginx's status for this."""
    return ApiError(499, "the client hung up")
