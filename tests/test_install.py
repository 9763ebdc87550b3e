"""What a user installs: the pins, the ranges, and the wheel."""

import ast
import os
import platform
import sys
from importlib.metadata import packages_distributions
from types import SimpleNamespace

import pytest
from hatchling.metadata.core import ProjectMetadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, process

import demo

PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
SYSTEMS = [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")]
PROJECT = ProjectMetadata(str(ROOT), None).config["project"]
RANGES = [
    Requirement(line)
    for lines in [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
    for line in lines
]


def listed(name):
    lines = (line.split("#")[0].strip() for line in (ROOT / name).read_text().splitlines())
    return [Requirement(line) for line in lines if line and not line.startswith("-r ")]


@pytest.mark.parametrize("name", ["constraints.txt", "tests/requirements-outside.txt"])
def test_every_pin_is_exact(name):
    for pin in listed(name):
        assert [part.operator for part in pin.specifier] == ["=="], pin


@pytest.mark.parametrize("python", PYTHONS)
def test_each_system_has_one_pin_within_each_range(python):
    pins = listed("constraints.txt")
    for system, machine in SYSTEMS:
        where = {"python_version": python, "python_full_version": f"{python}.0"}
        where |= {"sys_platform": system, "platform_machine": machine}
        for wanted in RANGES + listed("requirements-dev.txt"):
            if wanted.marker and not wanted.marker.evaluate(where):
                continue
            same = [pin for pin in pins if pin.name == canonicalize_name(wanted.name)]
            here = [pin for pin in same if not pin.marker or pin.marker.evaluate(where)]
            assert len(here) == 1, f"{wanted} on {system}: run `make pins`"
            assert next(iter(here[0].specifier)).version in wanted.specifier, wanted


def test_every_range_has_both_bounds():
    for wanted in RANGES:
        assert {part.operator for part in wanted.specifier} == {">=", "<"}, wanted


@pytest.mark.slow
def test_the_package_imports_only_what_it_declares():
    """A test package would hide a missing dependency from every other test."""
    imported = set()
    for path in [*ROOT.glob("llama3-*.py"), *ROOT.glob("paged_llama/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    optional = {"flash_attn", "triton", "_typeshed"}  # the last is only for the type checker
    parts = {"llvmlite", "pydantic_core", "anyio"}  # of numba, pydantic and starlette
    others = imported - sys.stdlib_module_names - optional - parts - {"paged_llama"}
    providers = packages_distributions()
    used = {canonicalize_name(providers.get(module, [module])[0]) for module in others}
    assert used <= {canonicalize_name(wanted.name) for wanted in RANGES}


@pytest.mark.slow
def test_the_wheel_holds_every_file(installed):
    files = [ROOT / "llama3-naive.py", ROOT / "llama3-paged.py", *ROOT.glob("paged_llama/**/*")]
    kept = [path for path in files if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in kept if not (installed / path.relative_to(ROOT)).exists()] == []


@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout(tiny, installed, tmp_path):
    start = (
        "from paged_llama import cli, paged; assert paged.__file__.startswith({!r}); cli.paged()"
    )
    flags = ["--model", tiny, "--device", "cpu", "--attention", "torch", "--dtype", "float16"]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    result = process("-c", start.format(str(installed)), 1, *flags, cwd=tmp_path, env=environment)
    assert result.status == 0 and "[1] Why is the sky blue?" in result.out


@pytest.mark.parametrize(
    ("python", "macos", "machine", "message"),
    [
        ((3, 9), "14.1", "arm64", "needs Python 3.10 to 3.15"),
        ((3, 16), "", "AMD64", "needs Python 3.10 to 3.15"),
        ((3, 12), "13.6", "arm64", "needs macOS 14"),
        ((3, 12), "15.0", "x86_64", "Apple silicon"),
        ((3, 10), "14.1", "arm64", "went on"),
        ((3, 15), "", "AMD64", "went on"),
    ],
)
def test_the_demo_names_an_unsupported_system(monkeypatch, python, macos, machine, message):
    monkeypatch.setattr(demo, "sys", SimpleNamespace(version_info=python, exit=sys.exit))
    monkeypatch.setattr(platform, "mac_ver", lambda: [macos])
    monkeypatch.setattr(platform, "machine", lambda: machine)
    with pytest.raises(SystemExit, match=message):
        demo.check_system()
        sys.exit("went on")


@pytest.mark.parametrize(
    ("found", "budget", "block_sizes"),
    [
        ("cpu torch.float32", [], [None]),
        ("cuda torch.float16", ["--kv-memory", "1.5GB"], [None]),
        ("cuda torch.bfloat16", ["--kv-memory", "1.5GB"], [None, "16"]),
    ],
)
def test_the_demo_tells_the_same_story_on_a_gpu(monkeypatch, found, budget, block_sizes):
    calls = []
    monkeypatch.setattr(demo.subprocess, "check_output", lambda *a, **k: found)
    monkeypatch.setattr(demo, "run", lambda caption, line, **_: calls.append(line.split()))
    demo.compare()
    assert calls[1] == ["llama3-naive.py", "8", *budget]
    paged = [call for call in calls if call[0] == "llama3-paged.py"]
    assert [call[-1] if "--block-size" in call else None for call in paged] == block_sizes
