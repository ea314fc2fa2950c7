"""Runs the code in the README, the manual and the docstrings, and checks what they say of the layout."""

import ast
import doctest
import importlib
import re
import sys
import types

import pytest

import lightning_distpart as package
from tests.ranks import ROOT, run_ranks
from tests.toys import Noisy, Recorder

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = sorted((ROOT / "lightning_distpart").rglob("*.py"))
FLOORS = {"order": 1, "errors": 1, "arguments": 1, "display": 1, "runtime": 2, "sources": 3, "graph": 3}
FLOORS |= {"loading": 4, "audit": 4, "trainer": 5, "previewing": 5}


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page):
    def job(rank):
        names = {"model": Recorder(), "train_set": Noisy(100), "val_set": Noisy(21), "labels": [0] * 90 + [1] * 10}
        module = sys.modules["page"] = types.ModuleType("page")  # so that its classes can be pickled
        vars(module).update(names)
        exec(compile(code_of(page), page.name, "exec"), vars(module))
        return "ran"

    assert set(run_ranks(2 if "devices=2" in code_of(page) else 1, job)) == {"ran"}


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_links_lead_somewhere_and_the_readme_links_to_every_page_and_notebook():
    linked = set()
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = (page.parent / link).resolve() if link else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {link}#{anchor}"
            linked |= {target} if page == PAGES[0] else set()
    assert linked >= {path.resolve() for path in [*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")]}


def test_the_page_of_errors_quotes_real_messages():
    quotes = re.findall(r'Error` \| "(.*?)" \|', (ROOT / "docs" / "errors.md").read_text())
    source = "".join(path.read_text() for path in MODULES)
    assert len(quotes) > 20 and not [quote for quote in quotes if quote not in source]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [name for module in (package, package.graph, package.testing) for name in module.__all__]
    assert not [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", manual)]


def test_docstring_examples():
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in MODULES if ">>>" in path.read_text()]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results and not any(result.failed for result in results)


def test_imports_point_downwards():
    for path in MODULES:
        floor = FLOORS.get(path.relative_to(ROOT).with_suffix("").parts[1], 6)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package, _, inner = (getattr(node, "module", None) or node.names[0].name).partition(".")
                needed = (
                    FLOORS.get(inner.split(".")[0] or node.names[0].name, 6) if package == "lightning_distpart" else 0
                )
                assert floor >= {"torch": 2, "lightning": 5, "pytorch_lightning": 5}.get(package, needed), (
                    f"{path}:{node.lineno}"
                )
