"""Runs the code in the README, the manual and the docstrings, and checks what they say of the layout."""

import ast
import doctest
import importlib
import re

import pytest

from tests.ranks import ROOT, run_ranks
from tests.toys import Noisy, Recorder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = sorted((ROOT / "lightning_distpart").rglob("*.py"))
FLOORS = {"order": 1, "errors": 1, "arguments": 1, "sources": 2, "audit": 2, "loading": 3, "graph": 3}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page):
    def job(rank):
        names = {"model": Recorder(), "train_set": Noisy(100), "val_set": Noisy(21), "labels": [0] * 90 + [1] * 10}
        exec(compile(code_of(page), page.name, "exec"), {"__name__": __name__, **names})
        return "ran"

    assert set(run_ranks(2 if "devices=2" in code_of(page) else 1, job)) == {"ran"}


def test_links_lead_to_pages():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/]+\.md)", page.read_text())]
    assert {(page.parent / link).resolve() for page, link in links} == {page.resolve() for page in PAGES[1:]}


def test_docstring_examples():
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in MODULES if ">>>" in path.read_text()]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and not any(result.failed for result in results)


def test_imports_point_downwards():
    for path in MODULES:
        floor = FLOORS.get(path.relative_to(ROOT).with_suffix("").parts[1], 4)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package, _, inner = (getattr(node, "module", None) or node.names[0].name).partition(".")
                needed = FLOORS.get(inner.split(".")[0], 4) if package == "lightning_distpart" else 0
                assert floor >= {"torch": 2, "lightning": 4, "pytorch_lightning": 4}.get(package, needed), (
                    f"{path}:{node.lineno}"
                )
