"""`make arm`: Debian's Python for aarch64, under qemu. It installs nothing outside its folder."""

import json
import re
import sys

import pytest
from hatchling.metadata.core import ProjectMetadata
from stand_in import (
    INHERITED,
    Python,
    assert_linux_tokens,
    call,
    copy_of_the_tree,
    folder,
    unless_made,
)
from support import ROOT, tokens

TORCH = "torch==2.9.1"  # the pinned one is a CUDA build on Arm, of several GB
TORCH_NEEDS = ["filelock", "typing-extensions", "sympy", "networkx", "fsspec", "setuptools"]
WHEELS = ["manylinux_2_28", "manylinux_2_27", "manylinux_2_26", "manylinux2014"]


def unpack_debian(root):
    """qemu for this machine and Python for Arm, through an apt with lists of its own."""
    state, cache = root / "apt", root / "apt" / "cache"
    for each in (state / "lists", cache / "archives"):
        (each / "partial").mkdir(parents=True)
    (state / "status").touch()
    apt = ["apt-get", "-qq", f"-oDir::State={state}", f"-oDir::State::status={state}/status"]
    apt += [f"-oDir::Cache={cache}"]
    call(*apt, "update")
    call(*apt, "download", "qemu-user-static", cwd=cache / "archives")
    apt += ["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    call(*apt, "update")
    packages = "python3.11", "libstdc++6", "libgomp1"
    call(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    for package in (cache / "archives").glob("*.deb"):
        call("dpkg", "--extract", package, root)


@pytest.fixture(scope="session")
def arm():
    home = folder("arm", "apt-get", "dpkg")
    root, site = home / "root", home / "site"
    with unless_made(root) as missing:
        if missing:
            unpack_debian(root)
    wanted = ProjectMetadata(str(ROOT), None).config["project"]["dependencies"]
    wanted = [each for each in wanted if not each.startswith("torch")] + TORCH_NEEDS + ["pytest"]
    pins = ROOT / "constraints.txt"
    with unless_made(site, f"{TORCH} {wanted} {pins.read_text()}") as missing:
        if missing:
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", site]
            pip += ["--python-version=3.11", "--only-binary=:all:"]
            pip += [f"--platform={name}_aarch64" for name in WHEELS]
            call(*pip, "--constraint", pins, *wanted)
            call(*pip, "--no-deps", TORCH)
    qemu = [root / "usr/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", root]
    environment = INHERITED | {"PYTHONPATH": str(site), "PYTHONNOUSERSITE": "1"}
    return Python(
        [*qemu, root / "usr/bin/python3.11"], copy_of_the_tree(home / "clone"), environment
    )


def test_it_is_arm(arm):
    assert arm("-c", "import platform; print(platform.machine())").out == "aarch64\n"


def test_the_kernels(arm):
    """The other slow ones start a Python, which qemu would not emulate."""
    chosen = "tests/kernels/test_kernels.py", "-k", "not slow or test_attention_of_any_shape"
    summary = arm("-m", "pytest", "-q", *chosen).out.splitlines()[-1]
    assert re.match(r"\d+ passed", summary) and "skipped" not in summary


@pytest.mark.parametrize("processor", ["generic", "neoverse-n1"])
def test_8_bit_weights_without_and_with_sdot(arm, processor):
    """qemu shows the host's /proc/cpuinfo, so Numba has to be told which processor this is."""
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": ""}
    arm = Python(arm.words, arm.clone, arm.environment | target)
    chosen = "tests/kernels/test_int8_matmul.py", "-k", "exactly or nan or any_shape"
    assert re.match(r"\d+ passed", arm("-m", "pytest", "-q", *chosen).out.splitlines()[-1])


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_a_tiny_model_gives_the_tokens_of_x86(arm, tiny, tmp_path, script):
    prompts = [{"prompt_token_ids": tokens(count)} for count in (45, 20)]
    (file := tmp_path / "prompts.json").write_text(json.dumps(prompts))
    line = [f"llama3-{script}.py", 2, "--model", tiny, "--prompts", file, "--kv-memory", "8MB"]
    line += ["--max-new-tokens", 8, "--ignore-eos", "--json"]
    assert_linux_tokens(arm(*line), *line)
