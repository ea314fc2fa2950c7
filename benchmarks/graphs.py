"""Neighbour sampling on a generated graph of Reddit's size, with skewed degrees."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch.distributed as dist

from benchmarks.measure import Row, Run, compared, drain, in_a_fork, lack_of_memory, megabytes, timed
from benchmarks.ranks import on_ranks
from lightning_distpart import PartitionedLoader
from lightning_distpart.graph import Graph, Neighbors

NODES, EDGES, FEATURES = 232_965, 114_600_000, 602
FANOUTS, BATCH, BATCHES = [25, 10], 1024, 20
CASES = {"Sampling a batch": "alone", "A batch with its features": "with features"}
MEMORY = "The host's memory with {}"


def generate(folder: str, scale: int) -> None:
    """Degrees are log-normal, and a node is a source as often as it is a target."""
    random, nodes = np.random.default_rng(0), NODES * scale
    weights = random.lognormal(0, 1.25, nodes)
    degrees = random.multinomial(EDGES * scale, weights / weights.sum())
    sources = np.repeat(np.arange(nodes, dtype=np.int32), degrees)
    random.shuffle(sources)
    features = random.random((nodes, FEATURES), np.float32)
    Graph.from_csr(np.append(0, degrees.cumsum()), sources, features=features, labels=np.arange(nodes) % 41).save(
        folder
    )
    np.save(f"{folder}/seeds.npy", random.permutation(nodes)[: BATCHES * BATCH].reshape(BATCHES, BATCH))


@contextmanager
def pyg_lib(python: str | None, folder: str, scale: int) -> Iterator[Callable[[str], float | str]]:
    """Yield a function that returns the peer's time for a batch, or why there is none."""
    if obstacle := "not installed" if python is None else lack_of_memory(2 * scale):
        yield lambda _: obstacle
        return
    command = [python, str(Path(__file__).with_name("pyg_peer.py")), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def ask(request: str) -> float:
            print(request, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield ask


def speeds(folder: str, run: Run) -> list[Row]:
    rows = []
    with pyg_lib(run.pyg_python, folder, run.scale) as peer:
        for case, request in CASES.items():
            graph = Graph.open(folder)
            if request == "alone":
                graph.features = graph.labels = None
            loader = PartitionedLoader(
                Neighbors(graph, np.load(f"{folder}/seeds.npy").ravel(), FANOUTS), batch_size=BATCH
            )
            turns = [(timed(partial(drain, loader)) / BATCHES, peer(request)) for _ in range(5)]
            ours, theirs = map(min, zip(*turns, strict=True))
            rows.append(compared(case, "pyg-lib", ours, theirs, 2.5 if request == "alone" else None))
    return rows


def host_megabytes(folder: str, *, copies: bool) -> float:
    """Return the ranks' proportional set sizes together, once each has read the whole graph and holds a batch."""
    graph, sizes = Graph.open(folder), [0.0] * dist.get_world_size()
    dist.barrier()
    before = megabytes("Pss", "self/smaps_rollup")
    if copies:
        arrays = {name: np.load(f"{folder}/{name}.npy") for name in ("indptr", "indices", "features", "labels")}
        graph = Graph.from_csr(**arrays)
    drain(array.max() for array in (graph._sources, graph.features))
    batch = next(
        iter(PartitionedLoader(Neighbors(graph, np.load(f"{folder}/seeds.npy").ravel(), FANOUTS), batch_size=BATCH))
    )
    dist.barrier()
    dist.all_gather_object(sizes, megabytes("Pss", "self/smaps_rollup") - before)
    del batch
    return sum(sizes)


def memory(folder: str, ranks: int, scale: int) -> Row:
    def measure(copies: bool) -> str:
        return f"{on_ranks(ranks, partial(host_megabytes, folder, copies=copies)):,.0f} MB"

    case = MEMORY.format("1 rank" if ranks == 1 else f"{ranks} ranks")
    return Row(case, "a copy for each rank", measure(False), lack_of_memory(ranks * (scale + 0.4)) or measure(True))


def rows(run: Run) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        no_room = shutil.disk_usage(folder).free < 1.2e9 * run.scale and f"not run: needs {1.2 * run.scale} GB of disk"
        if obstacle := no_room or lack_of_memory(1.2 * run.scale):
            yield from (Row(case, ours=obstacle) for case in (*CASES, *map(MEMORY.format, ("1 rank", "4 ranks"))))
            return
        in_a_fork(partial(generate, folder, run.scale))
        yield from in_a_fork(partial(speeds, folder, run))
        yield from (memory(folder, ranks, run.scale) for ranks in (1, 4))
