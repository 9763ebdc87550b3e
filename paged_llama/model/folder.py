"""Helpers that find and check the files in a model's folder, which is in one of two formats.

             Hugging Face's format     Meta's format
config       config.json               params.json
tokenizer    tokenizer.json            tokenizer.model
weights      model*.safetensors        consolidated.NN.pth
"""

import json
from pathlib import Path
from typing import Any

from paged_llama.base.errors import BadInput, first_line

JsonObject = dict[str, Any]  # a parsed JSON file, whose values have not been checked

WEIGHT_INDEX = "model.safetensors.index.json"  # says which of several files has each weight
LFS_POINTER = b"version https://git-lfs"  # how a Git LFS pointer file begins

# Mistral publishes a third format, which we recognise only in order to refuse it.
MISTRAL_WEIGHTS = "consolidated*.safetensors"
MISTRAL_LAYOUT = (
    "is in Mistral's own layout, which is not read: give the same model in Hugging Face's format, "
    "with config.json and model*.safetensors"
)


def is_meta(folder: Path) -> bool:
    """Whether a model's folder is in Meta's format, where params.json stands for config.json."""
    return not (folder / "config.json").exists()


def read_json(path: Path) -> JsonObject:
    """Parse one of a model's JSON files. A missing file gives {}."""
    try:
        data = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as JSON ({first_line(error)})") from error
    if not isinstance(data, dict):
        raise BadInput(f"{path} should hold a JSON object")
    return data


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights, whether or not they are all there."""
    if is_meta(folder):
        shards = folder.glob("consolidated.[0-9][0-9].pth")
        last = max((int(path.name.split(".")[1]) for path in shards), default=0)
        return [meta_shard(folder, number) for number in range(last + 1)]
    file_of_weight = read_json(folder / WEIGHT_INDEX).get("weight_map")
    if not isinstance(file_of_weight, dict) or not file_of_weight:
        return [folder / "model.safetensors"]
    names = {str(name) for name in file_of_weight.values()}
    return [folder / name for name in sorted(names)]


def meta_shard(folder: Path, number: int) -> Path:
    return folder / f"consolidated.{number:02}.pth"


def has_weights(folder: Path) -> bool:
    return all(path.exists() for path in weight_files(folder))


def refuse_lfs_pointer(path: Path) -> None:
    """Without Git LFS, a clone has a few lines of text in place of each large file."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise BadInput(f"{path} cannot be read ({error.strerror})") from error
    if start == LFS_POINTER:
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def describe_other_folder(folder: Path) -> str | None:
    """Explain a folder that users often mistake for a model. Returns None for any other folder.

    The text continues an error message that begins with the folder's name.
    """
    if (folder / "adapter_config.json").exists():
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        base_model = f"its base model, {base}" if base else "its base model"
        return (
            f"is a LoRA adapter, not a whole model: give {base_model}, or a folder in which the "
            "two are merged (with peft's merge_and_unload)"
        )
    if any(folder.glob(MISTRAL_WEIGHTS)):
        return MISTRAL_LAYOUT
    # The user may have given the cache's models--owner--name/, or the snapshots/ inside it.
    for cache in (folder.absolute(), folder.absolute().parent):
        if cache.name.startswith("models--") and (cache / "snapshots").is_dir():
            name = cache.name.removeprefix("models--").replace("--", "/")
            return (
                f"is a folder of Hugging Face's download cache: give the model's name, {name}, "
                f"or one of the folders in {cache / 'snapshots'}"
            )
    return None
