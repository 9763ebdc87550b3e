"""Reading a folder's config in whichever format it has."""

from collections.abc import Callable
from pathlib import Path

from paged_llama.base.errors import BadInput, first_line
from paged_llama.model.config.hugging_face import read_config_json
from paged_llama.model.config.meta import read_params_json
from paged_llama.model.config.shape import Config
from paged_llama.model.folder import is_meta


def read_config(folder: Path, parse: Callable[[Path], Config] = read_config_json) -> Config:
    """Read a model's config. Raises BadInput if it is malformed or the scripts cannot run it.

    `parse` reads config.json. The simulator needs only sizes, so it passes a more lenient function.
    """
    path = folder / ("params.json" if is_meta(folder) else "config.json")
    try:
        return read_params_json(path) if is_meta(folder) else parse(path)
    except BadInput:  # a ValueError too, but its message is already meant for the user
        raise
    except KeyError as error:
        raise BadInput(f"{path} lacks {error}") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = first_line(error)
        raise BadInput(f"{path} does not describe a Llama or its like: {cause}") from error
