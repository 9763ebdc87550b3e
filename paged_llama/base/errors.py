"""The two failures that a user sees as one line, and not as a traceback."""


class BadInput(ValueError):
    """An option, file or model that cannot be used. A command exits with status 2.

    The message is for people. A program, such as the server, reads `field` and `code` instead.
    """

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the setting at fault, such as "top_p"
        self.code = code  # the kind of fault, such as "context_length_exceeded"


class OutOfMemory(MemoryError):
    """The KV cache or the model does not fit. A command exits with status 1."""


def first_line(error: BaseException) -> str:
    """The first line of a library's exception, short enough to quote in a message."""
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0][:300]
