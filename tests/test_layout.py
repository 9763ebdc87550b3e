"""The package's layers."""

import ast
from graphlib import TopologicalSorter

from support import ROOT

LAYERS = [  # top first
    "__main__ __init__",
    "serve",
    "tools",
    "extras",
    "cli",
    "api",
    "paged naive",
    "run",
    "budget device options",
    "model",
    "prompts",
    "kernels",
    "request sampling sampling_params top_p stats show text",
    "base",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "paged_llama").rglob("*.py")
} | {f"paged_llama.{name}": ROOT / f"llama3-{name}.py" for name in ("naive", "paged")}


def imported(module):
    """At the top, in functions, for types only, or as a string for `import_module`."""
    tree = ast.parse(FILES[module].read_text("utf-8"))
    if FILES[module].parent == ROOT:  # a script's `__main__` blocks call the command line
        tree.body = [n for n in tree.body if not ast.unparse(n).startswith("if __name__")]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for each in node.names:
                whole = f"{node.module}.{each.name}"
                yield whole if whole in FILES else node.module
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.Constant) and str(node.value).startswith("paged_llama."):
            yield node.value.partition(":")[0]


GRAPH = {module: set(imported(module)) for module in FILES}


def depth(module):
    return DEPTH[[*module.split("."), "__init__"][1]]


def test_imports_point_down_the_layers_and_never_in_a_circle():
    edges = [(a, b) for a, names in GRAPH.items() for b in names if b in FILES]
    assert ("paged_llama.paged", "paged_llama.run") in edges
    assert [(a, b) for a, b in edges if depth(b) < depth(a)] == []
    TopologicalSorter({a: names & FILES.keys() for a, names in GRAPH.items()}).prepare()


def test_an_init_file_has_no_logic():
    """The top one has a function that puts off the import of torch."""
    for path in (ROOT / "paged_llama").glob("*/**/__init__.py"):
        kinds = {type(node) for node in ast.parse(path.read_text("utf-8")).body}
        assert kinds <= {ast.Expr, ast.ImportFrom, ast.Assign}, path
