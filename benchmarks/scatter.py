"""Sending half of 1 GB of tensors from one rank to another."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.measure import Row, duration
from benchmarks.ranks import on_ranks
from lightning_distpart import distribute

SHAPE = (250_000, 1000)
Way = Callable[[torch.Tensor | None], object]


def ours(data: torch.Tensor | None) -> object:
    return distribute(None, data)


def object_list(data: torch.Tensor | None) -> object:
    received = [None]
    # Cloned, or each half would be pickled with the whole storage.
    dist.scatter_object_list(received, None if data is None else [half.clone() for half in data.chunk(2)])
    return received


def raw_send(data: torch.Tensor | None) -> object:
    if data is not None:
        return dist.send(data.chunk(2)[1], 1)
    dist.recv(half := torch.empty(SHAPE[0] // 2, SHAPE[1]), 0)
    return half


def megabytes(field: str) -> float:
    return next(int(line.split()[1]) for line in Path("/proc/self/status").open() if line.startswith(field)) / 1024


def measure(way: Way) -> tuple[float, list[float]]:
    """Return the time, and by how much each rank's peak memory grew."""
    data = torch.ones(SHAPE) if dist.get_rank() == 0 else None
    dist.barrier()
    before, start = megabytes("VmRSS"), time.perf_counter()
    kept = way(data)
    dist.barrier()
    took, peaks = time.perf_counter() - start, [0.0, 0.0]
    dist.all_gather_object(peaks, megabytes("VmHWM") - before)
    del kept
    return took, peaks


def rows() -> Iterator[Row]:
    ways = {"ours": ours, "scatter_object_list": object_list, "dist.send, unshuffled": raw_send}
    turns = [{name: on_ranks(2, lambda way=way: measure(way)) for name, way in ways.items()} for _ in range(5)]
    (our_time, our_peaks), *peers = (min(turn[name] for turn in turns) for name in ways)
    for name, (took, peaks) in zip(list(ways)[1:], peers, strict=True):
        yield Row(
            "Scattering 1 GB of tensors to 2 ranks",
            duration(our_time),
            f"{name}: {duration(took)}",
            f"{took / our_time:.3g}x",
        )
        memory = ["{:.0f} MB, {:.0f} MB".format(*values) for values in (our_peaks, peaks)]
        yield Row("Its extra peak memory on the source, and on the receiver", memory[0], f"{name}: {memory[1]}", "")
