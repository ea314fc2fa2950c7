"""Runs the code in the README and the manual, and checks what they say of the layout."""

import re
import sys
import types
from pathlib import Path

import pytest

import lightning_distpart as package
from tests.ranks import ROOT, run_python, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = sorted((ROOT / "lightning_distpart").rglob("*.py"))


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def code_of(page):
    return "\n".join(blocks_of(page))


PROGRAMS = {page.name: code_of(page) for page in PAGES if page.name != "jobs.md" and code_of(page)}
PROGRAMS |= {f"job {number}": block for number, block in enumerate(blocks_of(ROOT / "docs" / "jobs.md"))}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_code_runs(name):
    code = PROGRAMS[name]

    def job(rank):
        module = sys.modules["page"] = types.ModuleType("page")  # so that its classes can be pickled
        exec(compile(code, name, "exec"), vars(module))
        return "ran"

    assert set(run_ranks(2 if "L.Trainer(" in code and "devices=1," not in code else 1, job)) == {"ran"}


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


def test_the_manual_is_short():
    assert len(PAGES) <= 28 and sum(len(page.read_text().split()) for page in PAGES) <= 20_000


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [name for module in (package, package.graph, package.testing) for name in module.__all__]
    assert not [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", manual)]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_tutorials_commands_print_what_it_says(monkeypatch):
    page = ROOT / "docs" / "tutorial.md"
    Path("train.py").write_text(code_of(page))
    results = []
    for settings in re.findall(r"^(DEVICES=.*) python train.py", page.read_text(), re.MULTILINE):
        with monkeypatch.context() as environment:
            for setting in settings.split():
                environment.setenv(*setting.split("="))
            code, output = run_python("train.py")
        assert code == 0, output
        results.append(re.search(r"weights (\w{16}), accuracy (\S+)", output).groups())
    alone, _, resumed, *_ = results
    assert alone == resumed and len({digest for digest, _ in results}) == 4
