"""`lab DIR` writes the student's file, and `lab DIR --check` grades it."""

import ast
import inspect
import json
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.base.terminal import printable
from paged_llama.cli.arguments import LabOptions
from paged_llama.tools.lab.contracts import KERNEL, PAGED, Lab
from paged_llama.tools.lab.grader import Result, grade

_MAIN = """\
if __name__ == "__main__":  # check the stages, then run as much as has passed
    from paged_llama.tools.lab import runner

    runner.{}(__name__)
"""


def functions(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    """Each function and method, under a key such as "BlockPool.release(self, seq)"."""
    scopes = {"": tree.body}
    scopes |= {f"{node.name}.": node.body for node in tree.body if isinstance(node, ast.ClassDef)}
    return {
        f"{owner}{node.name}({', '.join(arg.arg for arg in node.args.args)})": node
        for owner, body in scopes.items()
        for node in body
        if isinstance(node, ast.FunctionDef)
    }


def _stub(number: int, contract: str, indent: int) -> str:
    text = f"Stage {number}. {inspect.cleandoc(contract)}"
    end = "\n" if "\n" in text else ""
    return textwrap.indent(f'"""{text}{end}"""\nraise NotImplementedError\n', " " * indent)


def blank(source: str, lab: Lab = PAGED) -> str:
    """The student's file: the source, with a contract in place of each body that matters."""
    found, edits = functions(ast.parse(source)), []
    for number, stage in enumerate(lab.stages, 1):
        for name, contract in stage.contracts.items():
            if (node := found.get(name)) is None:
                raise BadInput(f"the lab is made from {lab.source}, which no longer has {name}")
            # From the end of the signature, so that no comment is left to give the body away.
            start = node.returns.end_lineno if node.returns else node.lineno
            stub = _stub(number, contract, node.col_offset + 4)
            edits.append((start or 0, node.end_lineno, stub))
    lines = source.split("\n")
    for start, end, text in sorted(edits, reverse=True):
        lines[start:end] = text.splitlines()
    body = "\n".join(lines).split('\nif __name__ == "__main__":\n')[0].rstrip()
    head = [
        'The lab. Search for "Stage N", and put your code in place of each `raise`.',
        *(f"  Stage {n}: {s.name}, about {s.minutes} minutes" for n, s in enumerate(lab.stages, 1)),
        *lab.advice.splitlines(),
        f"Check it: {check_command(Path('DIR', lab.source.name), lab)}    (DIR is this folder)",
    ]
    main = _MAIN.format("kernel" if lab.kernel else "main")
    return "".join(f"# {line}\n" for line in head) + f"\n{body}\n\n\n{main}"


def quoted(path: Path) -> str:
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))


def check_command(path: Path, lab: Lab = PAGED) -> str:
    target = path.parent if path.name == lab.source.name else path
    return f"python -m paged_llama lab {quoted(target)}{' --kernel' * lab.kernel} --check"


def write(path: Path, lab: Lab = PAGED) -> str:
    text, check = blank(lab.source.read_text("utf-8"), lab), check_command(path, lab)
    if path.is_symlink() or path.exists():
        raise BadInput(f"{path} exists and is left as it is. To check it: {check}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error
    return f'Wrote {path}. Search it for "Stage 1", write that, and run\n  {check}'


def summary(path: Path, results: list[Result], lab: Lab = PAGED) -> str:
    lines = [f"{n}. {result.name:30}{result.verdict}" for n, result in enumerate(results, 1)]
    failed = [(n, result) for n, result in enumerate(results, 1) if not result.passed]
    if all(lab.stages[n - 1].part == 3 for n, _ in failed):
        passed = "Parts 1 and 2 pass" if failed else "Every stage passes"
        flags = lab.flags.replace(" --samples 2", "") if failed else lab.flags
        run = f"python {quoted(path)} {flags}"
        lines += ["", f"{passed}, so your code can run the model:", f"  {run}"]
    for number, result in failed[:1]:
        lines += ["", f"Stage {number}, {result.message}"]
    return "\n".join(lines)


def main(options: LabOptions) -> int:
    given, lab = Path(options.folder), KERNEL if options.kernel else PAGED
    path = given if given.suffix == ".py" and not given.is_dir() else given / lab.source.name
    if not options.check:
        if options.json:
            raise BadInput("--json goes with --check")
        print(printable(write(path, lab)))
        return 0
    if not path.is_file():
        raise BadInput(f"there is no {path}. Without --check, this command writes it")
    results = grade(path, lab)
    as_json = json.dumps({"stages": [result._asdict() for result in results]})
    print(as_json if options.json else printable(summary(path, results, lab)))
    return int(not all(result.passed for result in results))
