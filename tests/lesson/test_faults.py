"""Whatever goes wrong gets one message that names the cause, and the right exit status."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from support import (
    assert_one_message,
    command,
    tokens,
)

from paged_llama import device
from paged_llama.model import hub
from paged_llama.options import LOCAL_MODEL, SMALL_MODEL, Options
from paged_llama.run import prepare


@pytest.fixture(autouse=True)
def weights_must_not_load(request, monkeypatch):
    if "decode" not in request.fixturenames:
        monkeypatch.setattr("paged_llama.run.build_model", lambda *_: pytest.fail("loaded weights"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("0", "number of requests"),
        ("-1", "number of requests"),
        ("abc", "'abc'"),
        ("100001", "100,000"),
        ("1000 --samples 1000", "100,000"),
        ("--max-new-tokens 0", "--max-new-tokens"),
        ("--samples 0", "--samples"),
        ("--temperature -1", "--temperature"),
        ("--temperature nan", "--temperature"),
        ("--top-p 1.5", "--top-p"),
        ("--block-size 0", "--block-size"),
        ("--block-size 16 --attention flash", "multiple of 256"),
        ("--attention cpu --dtype float16", "float32"),
        ("--kv-memory lots", "not a size"),
        ("--kv-memory 1kB", "holds no block"),
        ("--kv-memory 900TB", "of memory"),
        ("--num-blocks 2000000 --block-size 100000", "of memory"),
        ("--kv-memory 1GB --num-blocks 4", "not both"),
        ("--max-seq-len 2000", "1,024"),
        ("--device tpu", "--device"),
        ("--prompts missing.json", "missing.json"),
        ("--model ./missing", "no such folder"),
        ("--nonsense", "--nonsense"),
    ],
)
def test_bad_options(tiny, flags, cause):
    result = command("paged", "--model", tiny, *flags.split())
    assert_one_message(result, 2, cause)
    assert result.out == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ('["one", "tw', "cut off"),
        ('[{"prompt_token_ids": [5, 260]}]', "token id 260"),
    ],
)
def test_bad_prompt_files(tiny, tmp_path, content, cause):
    (tmp_path / "p.json").write_text(content)
    assert_one_message(
        command("naive", "--model", tiny, "--prompts", tmp_path / "p.json"), 2, cause
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu():
    assert_one_message(command("paged", "--device", "cuda"), 2, "no CUDA GPU")


def test_the_naive_script_explains_running_out_of_memory():
    hub.fetch_weights(SMALL_MODEL, hub.find_model(SMALL_MODEL))  # a download has its own output
    result = command("naive", 8, "--model", SMALL_MODEL, "--device", "cpu", "--kv-memory", "3GB")
    assert_one_message(
        result, 1, "8 x 8,192 tokens x 46,080 bytes = 3.02 GB", "3.00 GB", "7 requests"
    )


def test_a_small_machine_gets_a_smaller_cache_or_a_message(decode, tiny, monkeypatch):
    monkeypatch.setattr(device, "memory", lambda _: (510_000_000, 10**9))
    flags = "--prompt", "Hi", "--max-new-tokens", 1, "--json"
    result = command("paged", 600, "--model", tiny, *flags)
    assert "memory is short" in result.err and result.json["config"]["num_blocks"] < 1e7 / 8192
    monkeypatch.setattr(device, "memory", lambda _: (10**5, 10**9))
    assert_one_message(command("paged", "--model", tiny), 1, "the weights take")


def test_an_8_gb_laptop_keeps_the_3_gb_budget_while_the_requests_cannot_fill_it(monkeypatch):
    monkeypatch.setattr(device, "memory", lambda _: (25 * 10**8, 8 * 10**9))
    budgets = [
        prepare(Options(count=count, model=SMALL_MODEL, device="cpu")).kv_memory
        for count in (7, 49, 490)
    ]
    assert budgets[:2] == [3 * 10**9] * 2 and budgets[2] < 2 * 10**9


def test_when_no_naive_request_fits_the_message_names_the_way_out(tiny):
    result = command("naive", 1, "--model", tiny, "--kv-memory", "1kB")
    assert_one_message(result, 1, "0 requests fit", "--max-seq-len")


def test_weights_that_cannot_fit_are_refused_before_the_download(tiny, monkeypatch):
    monkeypatch.setattr(device, "memory", lambda _: (10**5, 10**5))
    monkeypatch.setattr(hub, "fetch_weights", lambda *_: pytest.fail("downloaded"))
    assert_one_message(command("paged", "--model", tiny), 1, "the weights take", "--quantization")


def test_macos_is_counted_on_to_make_room(tiny, monkeypatch):
    """It reports little as available, because it compresses and swaps only when it must."""
    system = SimpleNamespace(total=8 * 10**9, available=2 * 10**8, wired=2 * 10**9)
    monkeypatch.setattr(device.psutil, "virtual_memory", lambda: system)
    assert_one_message(command("paged", "--model", tiny), 1, "the weights take")
    monkeypatch.setattr(device, "sys", SimpleNamespace(platform="darwin"))
    assert prepare(Options(model=tiny, device="cpu")).kv_memory == 3 * 10**9


@pytest.mark.parametrize(
    ("files", "is_used"),
    [
        ([], False),
        (["README.md", "LICENSE", ".cache/huggingface/download/x.safetensors.lock"], False),
        (["original/params.json", "original/tokenizer.model"], False),
        (["original/consolidated.00.pth"], True),
        (["model-00001-of-00004.safetensors"], True),
    ],
)
def test_a_failed_download_is_not_the_default_model(tmp_path, monkeypatch, files, is_used):
    monkeypatch.chdir(tmp_path)
    (tmp_path / LOCAL_MODEL).mkdir()
    for name in files:
        path = tmp_path / LOCAL_MODEL / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert Options().model == (f"./{LOCAL_MODEL}" if is_used else SMALL_MODEL)


@pytest.mark.parametrize("how", [["naive"], ["paged"], ["paged", "--temperature", 1], ["beam"]])
def test_damaged_weights_are_an_error_and_not_an_empty_answer(decode, tiny, tmp_path, how):
    file = shutil.copytree(tiny, tmp_path / "m") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + b"\xff" * 4096)
    result = decode(how[0], [tokens(4)], 3, *how[1:], model=tmp_path / "m")
    assert_one_message(result, 2, "not finite")
