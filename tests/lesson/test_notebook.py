"""paged-attention.ipynb, run from top to bottom on the real model."""

import html
import re

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT


@pytest.fixture
def notebook():
    return nbformat.read(ROOT / "paged-attention.ipynb", as_version=4)


def test_it_is_saved_with_its_outputs(notebook):
    nbformat.validate(notebook)
    outputs = {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    assert [name for name, shown in outputs.items() if not shown] == ["install"]
    assert "image/png" in outputs["sweep"][-1].data


@pytest.mark.slow
def test_its_cells_show_what_its_text_says(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = {cell.id: cell.get("outputs", []) for cell in notebook.cells}
    text = {name: "".join(o.get("text", "") for o in each) for name, each in outputs.items()}

    assert "Warning" not in "".join(text.values())
    assert "Answered: 7 of 7" in text["naive-7"]
    assert "out of memory: 8 x" in text["naive-8"]
    assert "Answered: 49 of 49 requests, 49 at once" in text["paged-49"]
    assert "naive runs out after 3" in text["sweep"] and "paged preempts at" in text["sweep"]
    assert "image/png" in outputs["sweep"][-1].data
    assert "block table [0, 3]" in text["allocate"]
    assert outputs["translate"][-1].data["text/plain"] == "(3, 0)"
    assert re.search(r" 1 +running +\[0, 1\] +running +\[0, 2\]", text["steps"])
    assert re.findall(r"(\d+) .*waiting", text["steps"]) == ["8", "9"]
    assert re.search(r" 10 .* running +\[0, 2, ", text["steps"])
    assert re.search(r"index=2, text=.*\n<EnginePool: .*{0: 3, 1: 3, ", text["llm"])
    going_in, coming_out = re.findall(r"\[-?\d.*\]", text["key"])
    assert going_in == coming_out and "block 3, offset 1" in text["key"]
    assert text["key"].endswith("True\n")

    frame = outputs["page"][-1].data["text/html"]
    page = re.search('<iframe width="100%" height="720" srcdoc="([^"]*)">', frame)[1]
    assert html.unescape(page) == (tmp_path / "replay.html").read_text("utf-8")
    assert "image/png" in outputs["plot"][-1].data
