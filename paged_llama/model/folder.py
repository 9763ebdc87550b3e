"""The files in a model's folder, in Hugging Face's format or in Meta's."""

import json
from pathlib import Path
from typing import Any

from paged_llama.base.errors import BadInput, first_line

JsonObject = dict[str, Any]  # a file's settings, whose types are known only once they are checked

WEIGHT_INDEX = "model.safetensors.index.json"  # says which of several files has each weight
LFS_POINTER = b"version https://git-lfs"

MISTRAL_WEIGHTS = "consolidated*.safetensors"
MISTRAL_LAYOUT = (
    "is in Mistral's own layout, which is not read: give the same model in Hugging Face's format, "
    "with config.json and model*.safetensors"
)


def is_meta(folder: Path) -> bool:
    """Whether a model's folder is in Meta's format, where params.json stands for config.json."""
    return not (folder / "config.json").exists()


def read_json(path: Path) -> JsonObject:
    """One of a model's JSON files, or {} if the model has none."""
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
    """What a folder is and what to give instead, for the kinds that get mistaken for a model."""
    if (folder / "adapter_config.json").exists():
        base = read_json(folder / "adapter_config.json").get("base_model_name_or_path")
        base_model = f"its base model, {base}" if base else "its base model"
        return (
            f"is a LoRA adapter, not a whole model: give {base_model}, or a folder in which the "
            "two are merged (with peft's merge_and_unload)"
        )
    if any(folder.glob(MISTRAL_WEIGHTS)):
        return MISTRAL_LAYOUT
    for cache in (folder.absolute(), folder.absolute().parent):  # it, or its snapshots/
        if cache.name.startswith("models--") and (cache / "snapshots").is_dir():
            name = cache.name.removeprefix("models--").replace("--", "/")
            return (
                f"is a folder of Hugging Face's download cache: give the model's name, {name}, "
                f"or one of the folders in {cache / 'snapshots'}"
            )
    return None
