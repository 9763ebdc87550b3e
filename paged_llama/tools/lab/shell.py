"""The commands that the lab tells a student to type."""

import shlex
import subprocess
import sys
from pathlib import Path

from paged_llama.tools.lab.stages import KERNEL, Lab


def check_command(path: Path, lab: Lab) -> str:
    target = path.parent if path.name == lab.source.name else path
    flags = "--kernel --check" if lab is KERNEL else "--check"
    return f"python -m paged_llama lab {_quoted(target)} {flags}"


def run_command(path: Path, lab: Lab, sharing: bool) -> str:
    """The command that runs the model. `sharing` says whether the stages about sharing pass."""
    flags = lab.run_flags
    if not sharing:  # a second sample needs a fork
        flags = flags.replace(" --samples 2", "")
    return f"python {_quoted(path)} {flags}"


def _quoted(path: Path) -> str:
    if sys.platform == "win32":
        return subprocess.list2cmdline([path])
    return shlex.quote(str(path))
