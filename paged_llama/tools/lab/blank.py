"""Makes the student's file from the finished one.

The body of each function in contracts.py is replaced by its contract, as a docstring, and
`raise NotImplementedError`. The file also gets a heading, and an ending that calls runner.py.
"""

import ast
import inspect
import textwrap
from pathlib import Path

from paged_llama.base.errors import BadInput
from paged_llama.tools.lab.contracts import Contract
from paged_llama.tools.lab.shell import check_command
from paged_llama.tools.lab.stages import Lab

_ORIGINAL_ENDING = '\nif __name__ == "__main__":\n'
_LAB_ENDING = """\
if __name__ == "__main__":  # check the stages, then run as much as has passed
    from paged_llama.tools.lab import runner

    runner.{entry_point}(__name__)
"""


def blank(source: str, lab: Lab) -> str:
    """The text of the student's file, given that of the lab's finished one."""
    for number, stage in enumerate(lab.stages, 1):
        for contract in stage.contracts:
            function = functions(source).get(contract.function)
            if function is None:
                raise BadInput(
                    f"the lab is made from {lab.source}, which no longer has {contract.function}"
                )
            source = _replace_body(source, function, _stub(number, contract))
    body = source.split(_ORIGINAL_ENDING)[0].rstrip()
    ending = _LAB_ENDING.format(entry_point=lab.entry_point)
    return f"{_heading(lab)}\n{body}\n\n\n{ending}"


def functions(source: str | bytes) -> dict[str, ast.FunctionDef]:
    """A file's functions and methods, under names like "translate" and "BlockPool.release"."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    found[f"{node.name}.{member.name}"] = member
    return found


def _stub(stage_number: int, contract: Contract) -> str:
    text = inspect.cleandoc(contract.text)
    if "\n" in text:  # a long docstring's closing quotes get a line of their own
        text += "\n"
    return f'"""Stage {stage_number}. {text}"""\nraise NotImplementedError'


def _replace_body(source: str, function: ast.FunctionDef, body: str) -> str:
    # Cut from the end of the signature, so that no comment is left to give the answer away.
    signature_end = function.returns.end_lineno if function.returns else function.lineno
    indent = " " * (function.col_offset + 4)
    lines = source.split("\n")
    lines[signature_end : function.end_lineno] = textwrap.indent(body, indent).split("\n")
    return "\n".join(lines)


def _heading(lab: Lab) -> str:
    lines = ['The lab. Search for "Stage N", and put your code in place of each `raise`.']
    for number, stage in enumerate(lab.stages, 1):
        lines.append(f"  Stage {number}: {stage.name}, about {stage.minutes} minutes")
    lines += inspect.cleandoc(lab.advice).strip().splitlines()
    command = check_command(Path("DIR", lab.source.name), lab)
    lines.append(f"Check it: {command}    (DIR is this folder)")
    return "".join(f"# {line}\n" for line in lines)
