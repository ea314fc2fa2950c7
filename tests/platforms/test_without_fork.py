"""Windows and macOS: spawned workers, and NumPy 1's 32-bit integers on Windows. No test here forks."""

import ast
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import lightning_distpart
from lightning_distpart import (
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Stream,
    Uniform,
    Weighted,
)
from lightning_distpart.graph import Graph, Neighbors
from tests.platforms.runs import SOURCES, as_list
from tests.streams import Counting, noisy, numbered_shards
from tests.toys import Noisy, fit, sized

PACKAGE = Path(lightning_distpart.__file__).parent
PLACE_OF_DTYPE = {"arange": 3, "array": 1, "cumsum": 2, "full": 2}


def test_numpy_is_told_the_dtype_wherever_it_would_choose_the_platforms_int():
    calls = [
        (path, node)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in [f"np.{name}" for name in PLACE_OF_DTYPE]
    ]
    untold = [
        f"{path}:{call.lineno}"
        for path, call in calls
        if len(call.args) <= PLACE_OF_DTYPE[call.func.attr] and "dtype" not in [word.arg for word in call.keywords]
    ]
    assert len(calls) > 20 and not untold


class NumPyOnWindows:
    """Makes 32-bit arrays of Python's ints where they fit."""

    def __getattr__(self, name):
        return partial(narrowed, getattr(np, name)) if name in (*PLACE_OF_DTYPE, "asarray") else getattr(np, name)


def narrowed(make, values, *args, **options):
    array = make(values, *args, **options)
    is_told = "dtype" in options or hasattr(values, "dtype") or any(isinstance(arg, type) for arg in args)
    fits = array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32))
    return array.astype(np.int32) if fits and not is_told else array


def edges_of_batches():
    graph = Graph([[n % 7 for n in range(40)], [n % 9 for n in range(40)]], features=np.eye(9))
    return [batch.edge_index.tolist() for batch in PartitionedLoader(Neighbors(graph, [0, 4, 8], [2, 2]), batch_size=2)]


def epochs():
    sources = [make() for make in SOURCES.values()]
    sources += [Uniform(Noisy(5), num_samples=13), Weighted(range(5), [1, 2, 3, 4, 5])]
    return [plain(sized(PartitionedLoader, source, batch_size=3)) for source in sources], edges_of_batches()


def plain(loader):
    return tree_map_only(torch.Tensor, as_list, list(loader))


def test_32_bit_default_integers_change_nothing(monkeypatch):
    expected = epochs()
    for name, module in list(sys.modules.items()):
        if name.startswith("lightning_distpart") and vars(module).get("np") is np:
            monkeypatch.setattr(module, "np", NumPyOnWindows())
    assert epochs() == expected and expected[1][0][0]


@pytest.mark.slow
@pytest.mark.parametrize("is_mixture", [pytest.param(False, marks=pytest.mark.slow), True])
def test_spawned_workers_give_the_batches_of_a_run_without_any(is_mixture):
    def trained(**options):
        tasks = {"rows": Noisy(9), "plain": Stream(Counting(9), transform=noisy), "shards": numbered_shards([4, 5])}
        source = MultiTask(tasks, weights=dict.fromkeys(tasks, 1), steps_per_epoch=9) if is_mixture else Noisy(9)
        return plain(PartitionedLoader(source, batch_size=2, **options))

    assert trained(num_workers=1, multiprocessing_context="spawn") == trained()


def test_an_audited_fit_where_no_process_can_be_forked(monkeypatch):
    monkeypatch.setattr("lightning_distpart.workers.child.CAN_FORK", False)
    audit = PartitionAudit()
    model = fit(PartitionedDataModule(Noisy(8), Counting(5), batch_size=2), callbacks=[audit])
    assert len(model.trained) == 4 and not audit.report.findings
    assert audit.report.passes[-1].checks["determinism"].status == "passed"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "options", [{"source": Stream(lambda: range(4))}, {"source": range(4), "collate_fn": lambda samples: samples}]
)
def test_a_lambda_that_cannot_be_sent_to_a_spawned_worker(options):
    with pytest.raises(TypeError, match=r"started by spawn.*lambda.*top of a module.*num_workers=0"):
        list(PartitionedLoader(**options, batch_size=2, num_workers=1, multiprocessing_context="spawn"))
