"""`lab DIR` writes the student's file, and `lab DIR --check` grades it."""

import argparse
import json
import re
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import printable
from paged_llama.tools.lab.blank import blank
from paged_llama.tools.lab.grader import Result, first_failure, grade
from paged_llama.tools.lab.shell import check_command, run_command
from paged_llama.tools.lab.stages import KERNEL, PAGED, Lab


def main(args: argparse.Namespace) -> int:
    lab = KERNEL if args.kernel else PAGED
    path = Path(args.folder)
    if path.suffix != ".py" or path.is_dir():
        path /= lab.source.name

    if not args.check:
        if args.json:
            raise BadInput("--json goes with --check")
        _write(path, lab)
        return 0

    if not path.is_file():
        raise BadInput(f"there is no {path}. Without --check, this command writes it")
    if _is_kernel_lab(path):
        lab = KERNEL
    results = grade(path, lab)
    print(_as_json(results) if args.json else printable(_summary(path, lab, results)))
    return 1 if first_failure(results) else 0


def _write(path: Path, lab: Lab) -> None:
    check = check_command(path, lab)
    if path.is_symlink() or path.exists():
        raise BadInput(f"{path} exists and is left as it is. To check it: {check}")
    text = blank(lab.source.read_text("utf-8"), lab)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
    print(printable(f'Wrote {path}. Search it for "Stage 1", write that, and run\n  {check}'))


def _is_kernel_lab(path: Path) -> bool:
    """Tell the labs apart by searching the text, as a file may be renamed or may not parse."""
    text = path.read_bytes()
    if re.search(rb"^class BlockPool\b", text, re.MULTILINE):
        return False
    if re.search(rb"^def attend\b", text, re.MULTILINE):
        return True
    return path.name == KERNEL.source.name


def _as_json(results: list[Result]) -> str:
    stages = [
        {"name": result.stage.name, "passed": result.passed, "message": result.message}
        for result in results
    ]
    return json.dumps({"stages": stages})


def _summary(path: Path, lab: Lab, results: list[Result]) -> str:
    """A line for each stage, the command to run the model if it can run, and the first failure."""
    lines = [f"{result.number}. {result.stage.name:30}{result.verdict}" for result in results]
    failure = first_failure(results)
    if failure is None:
        lines.append("\nEvery stage passes, so your code can run the model:")
        lines.append(f"  {run_command(path, lab, sharing=True)}")
    else:
        if failure.stage.sharing:
            lines.append("\nParts 1 and 2 pass, so your code can run the model:")
            lines.append(f"  {run_command(path, lab, sharing=False)}")
        lines.append(f"\nStage {failure.number}, {failure.message}")
    return "\n".join(lines)
