"""A model's sizes and settings, read from Hugging Face's config.json or Meta's params.json.

shape.py           `Config`, the result for either format
reader.py          `read_config`, which picks the format
hugging_face.py    config.json
meta.py            params.json
"""

from paged_llama.model.config.hugging_face import QUANTISATION_FILES, RUNNABLE, shape_of
from paged_llama.model.config.reader import read_config
from paged_llama.model.config.shape import Config, RopeScaling
from paged_llama.model.folder import read_json

__all__ = [
    "QUANTISATION_FILES",
    "RUNNABLE",
    "Config",
    "RopeScaling",
    "read_config",
    "read_json",
    "shape_of",
]
