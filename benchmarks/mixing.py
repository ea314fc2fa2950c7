"""Mixing tasks, and planning batches by length."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from benchmarks.measure import Peer, Row, Run, drain, duration, fastest, race
from lightning_distpart import Balanced, Bucketed, MultiTask, PartitionedLoader

SAMPLES, BATCH = 128_000, 64


def ours(tasks: dict[str, Any], mix: Any) -> None:
    drain(PartitionedLoader(MultiTask(tasks, weights=[1] * len(tasks), mix=mix), batch_size=BATCH))


def plain_loop(tasks: dict[str, Any], mix: str) -> None:
    """Draws a task for each step, or one for each sample of a batch, from shuffled lists."""
    orders = [cycle(np.random.permutation(len(task)).tolist()) for task in tasks.values()]
    datasets, shares = list(tasks.values()), np.full(len(tasks), 1 / len(tasks))
    for _ in range(sum(map(len, datasets)) // BATCH):
        if mix == "step":
            task = np.random.choice(len(tasks), p=shares)
            default_collate([datasets[task][index] for index in islice(orders[task], BATCH)])
        else:
            chosen = np.random.choice(len(tasks), BATCH, p=shares).tolist()
            default_collate([datasets[task][next(orders[task])] for task in chosen])


def interleaved(tasks: dict[str, Any]) -> None:
    import datasets

    parts = [task.shuffle(seed=0) for task in tasks.values()]
    mixed = datasets.interleave_datasets(parts, [1 / len(tasks)] * len(tasks), seed=0)
    drain(default_collate(mixed.__getitems__(range(i, i + BATCH))) for i in range(0, len(mixed) - BATCH, BATCH))


def as_hugging_face(tasks: dict[str, Any]) -> dict[str, Any]:
    import datasets

    return {name: datasets.Dataset.from_dict({"id": ids}) for name, ids in tasks.items()}


def rows(run: Run) -> Iterator[Row]:
    for count in (2, 100):
        tasks: dict[str, Any] = {f"task {n}": list(range(SAMPLES * run.scale // count)) for n in range(count)}
        for mix in ("step", "sample"):
            floor = 1 if (count, mix) == (100, "sample") else None
            loop = Peer("a loop over numpy.random.choice", partial(plain_loop, tasks, mix), floor)
            yield from race(f"{count} lists, mixed by {mix}", partial(ours, tasks, mix), loop)
        case = f"{count} Hugging Face datasets, mixed by sample"
        if importlib.util.find_spec("datasets") is None:
            yield Row(case, "interleave_datasets", theirs="not installed")
            continue
        tasks = as_hugging_face(tasks)
        peer = Peer("interleave_datasets", partial(interleaved, tasks), 0.8 if count == 100 else None)
        yield from race(case, partial(ours, tasks, "sample"), peer)
    lengths = np.random.default_rng(0).integers(5, 201, 10**7 * run.scale)

    def source() -> Bucketed:
        return Bucketed(range(len(lengths)), lengths, max_tokens=4096)

    planned, epoch = fastest(source, lambda: drain(PartitionedLoader(source(), rank=0, world_size=8)), repeats=3)
    yield Row("Planning Bucketed, N=10^7, 4,096 tokens", ours=duration(planned))
    yield Row("The same, with all the batches of one of 8 ranks", ours=duration(epoch))
    balanced = Balanced(range(len(lengths)), np.random.default_rng(1).zipf(1.5, len(lengths)) % 100)

    def plan_epoch(data: Any) -> None:
        drain(PartitionedLoader(Bucketed(data, lengths, max_tokens=4096), collate_fn=list))

    alone, drawn = fastest(partial(plan_epoch, balanced.dataset), partial(plan_epoch, balanced), repeats=1)
    yield Row(
        "All the batches of Bucketed(Balanced), N=10^7, in times those of Bucketed alone",
        ours=f"{drawn / alone:.2f}x",
        floor="at most 2x",
        missed=drawn > 2 * alone,
    )
