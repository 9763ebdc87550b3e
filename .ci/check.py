"""Do what a new user does, in a temporary clone with empty caches, and then run the tests.

It needs only Python and git. Windows has no make, so there it calls demo.py and pytest.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WINDOWS = os.name == "nt"
# What the README promises of the demo's last 30 lines, in order.
STORY = [
    r"^Fragmented Memory: .*\(9\d\.\d%\)",
    r"^out of memory: 8 x ",
    r"\| cpu attention \|",
    r"^Answered: 49 of 49 requests",
    r"^Fragmented Memory: .*\(\d\.\d%\)",
    r" naive .* tokens/s",
    r" paged .* tokens/s",
]


def run(*command: str | Path, cwd: Path, status: int = 0) -> str:
    """Run a command, showing its output as it comes. Any other exit status ends the check."""
    shown = " ".join(map(str, command))
    print(f"\n$ {shown}", flush=True)
    lines = []
    with subprocess.Popen(
        command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        for line in process.stdout:
            lines.append(line)
            sys.stdout.buffer.write(line)
            sys.stdout.flush()
    if process.returncode != status:
        sys.exit(f"FAILED: `{shown}` exited with {process.returncode}, not {status}")
    return b"".join(lines).decode(errors="replace")


def expect(output: str, *patterns: str) -> None:
    """End the check unless the output matches each pattern, one after another."""
    for pattern in patterns:
        match = re.search(pattern, output, re.MULTILINE)
        if not match:
            sys.exit(f"FAILED: the output above lacks {pattern!r}")
        output = output[match.end() :]


def program(environment: Path, name: str) -> Path:
    return environment / "Scripts" / f"{name}.exe" if WINDOWS else environment / "bin" / name


def pip(environment: Path, *arguments: str | Path) -> str:
    return run(program(environment, "python"), "-m", "pip", *arguments, cwd=environment.parent)


def make_clone(clone: Path) -> None:
    """Clone the project, with whatever is not committed yet as one more commit."""
    author = ["-c", "user.name=check", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", "clone", "--quiet", ROOT, clone, cwd=ROOT)
    run("git", "--work-tree", ROOT, "add", "--all", cwd=clone)
    run("git", *author, "commit", "--quiet", "--allow-empty", "-m", "Working tree", cwd=clone)
    run("git", "reset", "--quiet", "--hard", cwd=clone)


def check_demo(clone: Path) -> None:
    command = (
        [sys.executable, "demo.py"] if WINDOWS else ["make", "demo", f"PYTHON={sys.executable}"]
    )
    lines = run(*command, cwd=clone).splitlines()
    expect("\n".join(lines[-30:]), *STORY)
    if len(lines) > 80:
        sys.exit(f"FAILED: the demo printed {len(lines)} lines")
    python = program(clone / ".venv", "python")
    printed = run(python, "llama3-minimal.py", "2", "--max-new-tokens", "8", cwd=clone)
    expect(printed, "^Answered: 2 of 2 requests")


def check_minimal(script: Path, environment: Path) -> None:
    """Alone in a folder, after the one pip line that it gives."""
    alone = Path(shutil.copy(script, environment.parent))
    lines = [line.strip() for line in script.read_text("utf-8").splitlines()]
    pip_line = next(line for line in lines if line.startswith("pip install"))
    pip(environment, *shlex.split(pip_line)[1:])
    command = program(environment, "python"), alone, "2", "--max-new-tokens", "8"
    expect(run(*command, cwd=alone.parent), "^Answered: 2 of 2 requests")
    alone.unlink()
    # Without transformers to hold them back, the package may take newer ones of these.
    pip(environment, "uninstall", "--yes", "transformers", "tokenizers", "huggingface_hub")


def check_commands(environment: Path) -> None:
    folder = environment.parent
    short = ["2", "--max-new-tokens", "8"]
    for name in ("llama3-naive", "llama3-paged"):
        expect(run(program(environment, name), *short, cwd=folder), "^Answered: 2 of 2 requests")
    tools = program(environment, "paged-llama")
    expect(run(tools, "--help", cwd=folder), "replay")
    run(tools, "replay", cwd=folder)
    page = folder / "replay.html"
    expect(page.read_text(encoding="utf-8"), "<script")
    page.unlink()


def check_installed(clone: Path) -> None:
    """A git URL, then the wheel, beside a torch and with the newest packages that they allow."""
    pinned = pip(clone / ".venv", "freeze").split()
    torch = next(pin for pin in pinned if pin.startswith("torch==")).partition("+")[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = folder / "environment"
        run(sys.executable, "-m", "venv", environment, cwd=folder)
        pip(environment, "install", "--no-compile", torch)
        check_minimal(clone / "llama3-minimal.py", environment)
        pip(environment, "wheel", "--no-deps", clone)
        [wheel] = folder.glob("*.whl")
        for source in (f"git+{clone.as_uri()}", f"{wheel}[serve]"):
            pip(environment, "install", "--no-compile", source)
            expect(pip(environment, "freeze"), f"^{re.escape(torch)}")
            check_commands(environment)
            pip(environment, "uninstall", "--yes", "paged-llama")


def check_tests(clone: Path) -> None:
    if WINDOWS:
        pip(clone / ".venv", "install", "-r", "requirements-dev.txt")
        run(program(clone / ".venv", "python"), "-m", "pytest", cwd=clone)
    else:
        run("make", "test", cwd=clone)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for variable in ("HF_HOME", "HF_HUB_CACHE", "NUMBA_CACHE_DIR"):
            os.environ[variable] = str(folder / variable.lower())
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # the demo's sizes are those of a CPU
        os.environ.pop("PYTHONPATH", None)
        clone = folder / "paged-llama"
        for step in (make_clone, check_demo, check_installed, check_tests):
            step(clone)
    print("\nAll checks passed.")


if __name__ == "__main__":
    main()
