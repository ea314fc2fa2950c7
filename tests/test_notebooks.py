"""Each notebook asserts its own claims, and is run here in a real kernel."""

import os

import nbclient
import nbformat
import pytest

from tests.ranks import ROOT

PLOTS = {"1-imbalanced-classes": 2, "2-audit-and-mend": 2, "3-mixed-streams-and-resume": 0, "4-graphsage": 0}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_it_runs_and_leaves_nothing_behind(path, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "commit notebooks without outputs"
    nbclient.NotebookClient(notebook, timeout=180).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == PLOTS[path.stem]
    assert not os.listdir()
