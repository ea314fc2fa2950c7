"""Sending half of 1 GB of tensors from one rank to another."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.measure import Row, Run, compared, lack_of_memory, megabytes
from benchmarks.ranks import on_ranks
from lightning_distpart import distribute

ROWS, COLUMNS = 250_000, 1000
Way = Callable[[torch.Tensor | None, int], object]


def ours(data: torch.Tensor | None, rows: int) -> object:
    return distribute(None, data)


def object_list(data: torch.Tensor | None, rows: int) -> object:
    received = [None]
    # Cloned, or each half would be pickled with the whole storage.
    dist.scatter_object_list(received, None if data is None else [half.clone() for half in data.chunk(2)])
    return received


def raw_send(data: torch.Tensor | None, rows: int) -> object:
    if data is not None:
        return dist.send(data.chunk(2)[1], 1)
    dist.recv(half := torch.empty(rows // 2, COLUMNS), 0)
    return half


def measure(way: Way, rows: int) -> tuple[float, str]:
    """Return the time, and by how much each rank's peak memory grew."""
    data = torch.ones(rows, COLUMNS) if dist.get_rank() == 0 else None
    dist.barrier()
    before, start = megabytes("VmRSS"), time.perf_counter()
    kept = way(data, rows)
    dist.barrier()
    took, peaks = time.perf_counter() - start, [0.0, 0.0]
    dist.all_gather_object(peaks, megabytes("VmHWM") - before)
    del kept
    return took, "{:,.0f} and {:,.0f} MB".format(*peaks)


def rows(run: Run) -> Iterator[Row]:
    def turn(way: Way, gigabytes: float) -> tuple[float | str, str]:
        obstacle = lack_of_memory(gigabytes * run.scale)
        return (obstacle, "not run") if obstacle else on_ranks(2, partial(measure, way, ROWS * run.scale))

    turns = [[turn(ours, 1.6), turn(object_list, 7), turn(raw_send, 1.6)] for _ in range(5 if run.scale == 1 else 2)]
    (our_time, our_peaks), *peers = map(min, zip(*turns, strict=True))
    floors = {"scatter_object_list": 2, "dist.send, unshuffled": 1 / 1.5}
    for (name, floor), (took, peaks) in zip(floors.items(), peers, strict=True):
        case = "Scattering 1 GB to 2 ranks"
        yield Row(case, name, our_time) if isinstance(our_time, str) else compared(case, name, our_time, took, floor)
        yield Row("Its memory on the source and the receiver", name, our_peaks, peaks)
