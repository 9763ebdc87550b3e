"""A checkpoint that cannot be used gets one message, with the true cause."""

import json
import math
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import torch
from support import assert_one_message, command, edit_json, save_tiny_llama

from paged_llama.base.errors import OutOfMemory
from paged_llama.model.checkpoint import Checkpoint
from paged_llama.model.config import read_config


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def template(text):
    return lambda folder: (folder / "chat_template.jinja").write_text(text)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
LLAMA_3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 8192}
DAMAGE = {
    "cut off": lambda folder: cut(shard(folder)),
    "lacks": lambda folder: shard(folder).unlink(),
    "Git LFS": lambda folder: shard(folder).write_text(POINTER),
    "config.json cannot be read": lambda folder: cut(folder / "config.json"),
    "tokenizer.json is damaged": lambda folder: cut(folder / "tokenizer.json"),
    "has no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "holds no model": lambda folder: (folder / "config.json").unlink(),
    "the config says (96, 64)": config(intermediate_size=96),
    "model.layers.2": config(num_hidden_layers=3),
    "more layers": config(num_hidden_layers=1),
    "lacks 'hidden_size'": config(hidden_size=...),
    "does not describe a Llama": config(num_key_value_heads=3),
    "rope_theta is 0": config(rope_parameters={"rope_theta": 0}),
    "rope_theta is nan": config(rope_parameters={"rope_theta": math.nan}),
    "factor is 0": config(rope_parameters=LLAMA_3_ROPE | {"factor": 0}),
    "eps is -1": config(rms_norm_eps=-1),
    "'gpt2'": config(model_type="gpt2"),
    "biases": config(attention_bias=True),
    "quantised": config(quantization_config={"bits": 4}),
    "a quantised model": lambda folder: (folder / "hf_quant_config.json").write_text("{}"),
    "q_proj.bias, which": config(model_type="qwen2"),
    "window is 'wide'": config(model_type="mistral", sliding_window="wide"),
    "'yarn'": config(rope_parameters={"rope_type": "yarn"}),
    "outside its sandbox": template("{{ messages.__class__ }}"),
    "cannot be read": template("{% for"),
    "No users": template("{{ raise_exception('No users') }}"),
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("sharded"), shard="100KB")


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_or_unsupported_checkpoints(sharded, tmp_path, monkeypatch, cause):
    monkeypatch.setattr("paged_llama.run.build_model", lambda *_: pytest.fail("loaded weights"))
    DAMAGE[cause](shutil.copytree(sharded, tmp_path / "m"))
    assert_one_message(command("paged", "--prompt", "Hi", "--model", tmp_path / "m"), 2, cause)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("meta", [False, True])
def test_an_intact_checkpoint_too_large_to_map(tiny, tmp_path, meta):
    import resource

    size = 2**32  # of a sparse file, which takes no room on the disk
    if meta:
        with torch.serialization.skip_data():
            torch.save(
                {"w": torch.empty(size, dtype=torch.uint8)}, tmp_path / "consolidated.00.pth"
            )
    else:
        shutil.copy(f"{tiny}/config.json", tmp_path)
        header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
        with (tmp_path / "model.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            file.truncate(file.tell() + size)
    usual = resource.getrlimit(resource.RLIMIT_AS)
    for room in (size // 2, size * 3 // 2)[: 1 if meta else 2]:  # safetensors maps a file twice
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, usual[1])
        )
        try:
            with pytest.raises(OutOfMemory, match=r"refused to map the 4\.29 GB"):
                Checkpoint(tmp_path, read_config(Path(tiny)))
        finally:
            resource.setrlimit(resource.RLIMIT_AS, usual)


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [({"dtype": "float16"}, "float16"), ({"torch_dtype": "bfloat16"}, "bfloat16"), ({}, None)],
)
def test_the_stored_dtype_is_known_before_the_weights_come(tiny, tmp_path, changes, dtype):
    shutil.copy(f"{tiny}/config.json", tmp_path)
    edit_json(tmp_path / "config.json", **{"dtype": ...} | changes)
    assert read_config(tmp_path).stored_dtype == dtype


MISTRAL_PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96, "vocab_size": 9}
ADAPTER = {"base_model_name_or_path": "Org/Base", "peft_type": "LORA"}
CACHE = "models--Org--Name"


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        ({"m/params.json": MISTRAL_PARAMS}, "m", ["Mistral's own layout", "Hugging Face's format"]),
        ({"m/params.json": {}, "m/consolidated.safetensors": {}}, "m", ["Mistral's own layout"]),
        ({"m/adapter_config.json": ADAPTER}, "m", ["LoRA adapter", "Org/Base", "merged"]),
        ({f"{CACHE}/snapshots/c/config.json": {}}, CACHE, ["download cache", "Org/Name"]),
        ({f"{CACHE}/snapshots/c/config.json": {}}, f"{CACHE}/snapshots", ["Org/Name"]),
    ],
)
def test_a_folder_that_is_mistaken_for_a_model(tmp_path, files, given, words):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    model = "--model", tmp_path / given
    assert_one_message(command("paged", "--prompt", "Hi", *model), 2, *words)
    assert_one_message(command("simulate", "--chat-tokens", 9, *model), 2, *words)


@pytest.mark.parametrize(
    ("file", "words"),
    [("adapter_config.json", "LoRA adapter"), ("consolidated.safetensors", "Mistral's own")],
)
def test_such_a_folder_with_a_config_in_it(tiny, tmp_path, file, words):
    folder = shutil.copytree(tiny, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / file).write_text("{}")
    assert_one_message(command("paged", "--prompt", "Hi", "--model", folder), 2, words)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("window", [-1, 0, None])
def test_ways_to_say_that_there_is_no_window(tiny, tmp_path, kind, window):
    shutil.copy(f"{tiny}/config.json", tmp_path)
    edit_json(tmp_path / "config.json", model_type=kind, sliding_window=window)
    config = read_config(tmp_path)
    assert (config.window, config.windowed_layers, config.context) == (0, 0, 1024)


def test_the_sampling_settings_that_a_model_recommends(tiny, tmp_path):
    shutil.copy(f"{tiny}/config.json", tmp_path)
    assert read_config(tmp_path).sampling_defaults == {}
    settings = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "max_new_tokens": 7}
    settings |= {"do_sample": True, "max_length": 4096}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    expected = {"temperature": 0.6, "top_p": 0.9, "max_tokens": 7}
    assert read_config(tmp_path).sampling_defaults == expected
