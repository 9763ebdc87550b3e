"""`make wine`: Python for Windows under Wine, in the environment that demo.py makes there."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from stand_in import (
    INHERITED,
    PATIENCE,
    Python,
    assert_linux_tokens,
    call,
    copy_of_the_tree,
    folder,
    linux,
    unless_made,
)

from paged_llama.tools.lab.stages import KERNEL, PAGED

QUIET = "mscoree,mshtml=;winedbg.exe=d"  # no offer to install .NET, and no debugger's window
CURES = {  # for faults of Wine 8's own
    # Its C library lacks functions that NumPy calls, and gloo hangs on its C++ library's mutex.
    "WINEDLLOVERRIDES": f"{QUIET};ucrtbase,msvcp140=n,b",
    "KMP_AFFINITY": "disabled",  # or torch ends with "OMP: Error #179"
    "HF_HUB_DISABLE_SYMLINKS": "1",  # it reports a link as made, and makes none
}
SHORT = "2", "--max-new-tokens", "8"
PRNG = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def unpack_python(root):
    create = (
        "micromamba",
        "create",
        "-q",
        "-y",
        "-p",
        root,
        "--platform=win-64",
        "-c",
        "conda-forge",
    )
    call(*create, "python=3.11", "vc14_runtime", env=os.environ | {"CONDA_OVERRIDE_WIN": "10"})
    for name in ("lib", "bin"):  # to Wine, lib and Lib are one name
        shutil.rmtree(root / name, ignore_errors=True)
    (root / "prng.def").write_text(PRNG)  # tokenizers needs this library, and Wine 8 has none
    call("ld", "-m", "i386pep", "--shared", "-e0", "-obcryptprimitives.dll", "prng.def", cwd=root)


@pytest.fixture(scope="session")
def bare():
    """Python and a clone, and nothing else."""
    home = folder("wine", "wine", "wineserver", "micromamba", "ld")
    environment = INHERITED | CURES | {"WINEPREFIX": str(home / "prefix"), "WINEDEBUG": "-all"}
    environment |= {"PIP_COMPILE": "0"}  # which saves minutes
    for name in {"HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"} & environment.keys():
        environment[name] = str(min(int(environment[name]), PATIENCE))  # Windows has a largest one
    with unless_made(home / "python") as missing:
        if missing:
            unpack_python(home / "python")
    with unless_made(home / "prefix") as missing:
        if missing:
            call("wine", "winecfg", "-v", "win10", env=environment | {"WINEDLLOVERRIDES": QUIET})
    clone = copy_of_the_tree(home / "clone")
    yield Python(["wine", home / "python" / "python.exe"], clone, environment)
    subprocess.run(["wineserver", "--kill"], env=environment)  # this prefix's processes, if any


@pytest.fixture(scope="session")
def windows(bare):
    bare("demo.py", "--install")
    return Python(["wine", bare.clone / ".venv/Scripts/python.exe"], bare.clone, bare.environment)


@pytest.mark.parametrize("script", ["naive", "paged"])
def test_a_script_gives_the_tokens_of_linux(windows, script):
    line = f"llama3-{script}.py", *SHORT, "--json"
    assert_linux_tokens(windows(*line), *line)


def test_the_minimal_script_gives_the_text_of_linux(windows):
    line = "llama3-minimal.py", *SHORT
    ours, theirs = (run(*line).out.partition("Throughput:")[0] for run in (windows, linux))
    assert ours == theirs and "Answered: 2 of 2" in ours


def test_two_workers(windows):
    line = "-m", "paged_llama", "parallel", *SHORT, "--workers", 2, "--json"
    result = windows(*line)
    assert result.json["config"]["workers"] == 2
    assert_linux_tokens(result, *line)
    left = Path(windows.environment["WINEPREFIX"]).glob("drive_c/users/*/**/tmp*/1.log")
    assert not list(left)


def test_the_replay_page_is_the_one_that_linux_writes(windows, tmp_path):
    pages = tmp_path / "windows.html", tmp_path / "linux.html"
    for run, page in zip((windows, linux), pages, strict=True):
        run("-m", "paged_llama", "replay", "--out", page)
    ours, theirs = (page.read_text("utf-8") for page in pages)
    assert ours == theirs and '"frames":[{' in ours


def test_the_server_answers_as_the_script_does_on_linux(windows):
    question = "Why is the sky blue?"
    expected = linux("llama3-paged.py", "--prompt", question, "--max-new-tokens", 8, "--json")
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
    with (
        ThreadPoolExecutor() as pool,
        windows.start("-m", "paged_llama", "serve", "--port", 0) as s,
    ):
        try:
            greeting = pool.submit(s.stdout.readline).result(PATIENCE)
            model, url = re.match(r"Serving (\S+) at (\S+)", greeting or s.stderr.read()).groups()
            how = {"json": body | {"model": model}, "timeout": PATIENCE, "trust_env": False}
            reply = httpx.post(f"{url}/chat/completions", **how).raise_for_status().json()
        finally:
            s.kill()
    (output,) = expected.json["requests"][0]["outputs"]
    assert reply["choices"][0]["message"]["content"] == output["text"] != ""


@pytest.mark.parametrize("lab", [PAGED, KERNEL], ids=["paged", "kernel"])
def test_the_lab_fails_a_blank_file_and_passes_the_answer(windows, tmp_path, lab):
    line = "-m", "paged_llama", "lab", tmp_path / "my lab", *["--kernel"] * (lab is KERNEL)
    windows(*line)
    assert "Stage 1, not written yet" in windows(*line, "--check", status=1).out
    shutil.copy(lab.source, tmp_path / "my lab")
    assert "Every stage passes" in windows(*line, "--check").out


def test_the_lab_stops_a_file_that_eats_memory(windows, tmp_path):
    """This one stops by itself at 4 GB, so that a failure harms nothing."""
    hungry = "import time\nx = [0]\nfor _ in range(28): x = x + x\ntime.sleep(99)\n"
    (file := tmp_path / "hungry.py").write_text(hungry)
    result = windows("-m", "paged_llama", "lab", file, "--check", status=1)
    assert "Stopped by the limit of 2 GB of memory" in result.out


LOOK = """
import json, time, psutil
from paged_llama.kernels.cpu import threads
load = threads.Load()
time.sleep(1)
print(json.dumps([load.idle_cores(), sum(t.idle for t in psutil.cpu_times(percpu=True))]))
"""


def test_idle_time_is_the_machines_and_busy_cores_leave_one_thread(windows):
    before, loop = psutil.cpu_times(), [sys.executable, "-c", "while True: pass"]
    busy = [subprocess.Popen(loop) for _ in range(psutil.cpu_count())]
    try:
        cores, idle = windows("-c", LOOK).json
    finally:
        for each in busy:
            each.kill()
            each.wait()
    after = psutil.cpu_times()
    assert cores == 1 and before.idle - 1 < idle < after.idle + after.iowait + 1


def test_the_demo(windows, bare):
    story = "Answered: 7 of 7 .*out of memory: 8 x .*cpu attention.*Answered: 49 of 49 "
    out = bare("demo.py", stderr=subprocess.STDOUT).out
    assert re.search(story, out, re.DOTALL)
    naive, paged = map(float, re.findall(r"Fragmented Memory: .*?\((.*?)%\)", out))
    assert naive > 90 and paged < 10
