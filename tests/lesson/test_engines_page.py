"""The example in docs/engines.md."""

import doctest

from support import ROOT


def test_split_k_gives_the_guides_result():
    page = ROOT / "docs" / "engines.md"
    failed, tried = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert tried > 5 and not failed
    assert "\n30.856\n" in page.read_text("utf-8")
    assert "\n30.856\n" in (ROOT / "docs" / "guide.md").read_text("utf-8")
