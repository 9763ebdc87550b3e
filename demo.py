"""The whole comparison, on any system with Python and nothing else:    python demo.py

It makes .venv and installs into it, unless that is done. Then it runs the naive and paged scripts.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
INSTALLED = ROOT / ".venv" / "installed"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRINT_DEVICE = """
from paged_llama.device import pick_device, pick_dtype
device = pick_device("auto")
print(device.type, pick_dtype("auto", device))
"""


def check_system() -> None:
    """Say what is wrong in one line, where pip would take a page. torch sets these limits."""
    if not (3, 10) <= sys.version_info[:2] <= (3, 15):
        sys.exit(f"paged-llama needs Python 3.10 to 3.15, and this is {platform.python_version()}")
    macos = platform.mac_ver()[0]
    if macos and (platform.machine() != "arm64" or int(macos.split(".")[0]) < 14):
        sys.exit("On a Mac, paged-llama needs macOS 14 or newer and a Python for Apple silicon")


def quietly(what: str, *command: str) -> None:
    """Run a command under a row of dots, and show what it printed only if it fails."""
    print(what, end=" ", flush=True)
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log) as process:
            while process.poll() is None:
                print(".", end="", flush=True)
                time.sleep(2)
        print(flush=True)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read().decode(errors='replace')}\nerror: {' '.join(command)} failed")


def is_installed() -> bool:
    """Whether .venv was installed after the last change to the lists of packages."""
    lists = [ROOT / name for name in ("requirements.txt", "constraints.txt", "pyproject.toml")]
    last_change = max(path.stat().st_mtime for path in lists)
    return INSTALLED.exists() and INSTALLED.stat().st_mtime >= last_change


def install() -> None:
    check_system()
    quietly("Making .venv", sys.executable, "-m", "venv", ".venv")
    pip_install = [str(PYTHON), "-m", "pip", "install", "-r", "requirements.txt"]
    quietly("Installing torch and the rest, which takes some minutes", *pip_install)
    INSTALLED.touch()


def run(caption: str, line: str, expected_status: int = 0) -> None:
    print(f"\n{caption}\n$ python {line}", flush=True)
    status = subprocess.run([str(PYTHON), *line.split()], cwd=ROOT).returncode
    if status != expected_status:
        sys.exit(status or 1)


def compare() -> None:
    found = subprocess.check_output([str(PYTHON), "-c", PRINT_DEVICE], cwd=ROOT, text=True)
    device, dtype = found.split()
    flags = ""  # for every command
    if device == "cuda":
        flags += " --kv-memory 1.5GB"  # of 16-bit numbers, so as many slots as a CPU's 3 GB
    if (ROOT / "Meta-Llama-3-8B-Instruct").exists():  # which the scripts would take
        flags += f" --model {SMALL_MODEL}"

    run(
        "1. A model keeps what it has read in a KV cache. Naive reserves the most for everyone:",
        f"llama3-naive.py 7 --show 1{flags}",
    )
    run("2. So an eighth request does not fit:", f"llama3-naive.py 8{flags}", expected_status=1)
    run(
        "3. Paged hands the same memory out in small blocks, as they are needed:",
        f"llama3-paged.py 49 --show 0{flags}",
    )
    if dtype == "torch.bfloat16":  # a GPU that is new enough for flash-attn
        flags += " --block-size 16"
        run(
            "flash-attn needs blocks of 256 tokens. Our Triton kernel takes blocks of 16:",
            f"llama3-paged.py 49 --show 0{flags}",
        )
    run(
        "4. The same 14 requests through both. Naive has to take them 7 at a time:",
        f"-m paged_llama compare 14 --no-prefix-cache --brief{flags}",
    )
    print("\nLess waste makes a larger batch, and one reading of the weights serves a whole batch.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Install paged-llama and run its demo")
    parser.add_argument("--install", action="store_true", help="only install")
    args = parser.parse_args()
    try:
        if not is_installed():
            install()
        if not args.install:
            compare()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
