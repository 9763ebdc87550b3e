import json
import signal
import zipfile

import pytest
import torch
from support import command, process, save_tiny_llama


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the tests that send it would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA GPU"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama. A token takes 512 bytes of its cache."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    folder = tmp_path_factory.mktemp("wheel")
    assert process("-m", "hatchling", "build", "-t", "wheel", "-d", folder).status == 0
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def decode(tiny, tmp_path):
    """decode("paged", [prompt, ...], new tokens, *flags): the tiny Llama on a CPU, as JSON.

    The number of new tokens may be a list, with one for each prompt. Stop tokens are ignored.
    """

    def run(name, prompts, new, *flags, model=tiny):
        counts = new if isinstance(new, list) else [new] * len(prompts)
        pairs = zip(prompts, counts, strict=True)
        path = tmp_path / "prompts.json"
        path.write_text(json.dumps([{"prompt_token_ids": p, "max_tokens": n} for p, n in pairs]))
        sized = "--num-blocks" in flags or "--kv-memory" in flags
        fixed = ["--model", model, "--prompts", path, "--device", "cpu", "--ignore-eos", "--json"]
        budget = [] if sized else ["--kv-memory", "8MB"]
        result = command(name, len(prompts), *fixed, *budget, *flags)
        if result.status == 0 and "stats" in result.json:
            assert result.stats.get("blocks_in_use_at_end", 0) == 0
        return result

    return run
