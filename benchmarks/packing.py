"""Packing token lists with log-normal lengths into rows of 1,024."""

import importlib.util
import json
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Peer, Row, Run, compared, duration, traced_megabytes
from lightning_distpart import Bucketed, MultiTask, Packed, PartitionedLoader, Stream

ROW, BATCH, SHARD = 1024, 8, 1024


def lengths_of(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(4.5, 0.9, count).clip(4, ROW).astype(np.int64)


def write_shards(folder: Path, lengths: np.ndarray) -> list[Path]:
    generator, paths = np.random.default_rng(1), []
    for number, of_shard in enumerate(lengths.reshape(-1, SHARD)):
        lines = (json.dumps({"input_ids": generator.integers(1, 50000, size).tolist()}) + "\n" for size in of_shard)
        paths.append(folder / f"{number:04}.jsonl")
        paths[-1].write_text("".join(lines))
    if importlib.util.find_spec("zephon"):  # without an index it would read each shard once more, to count its lines
        importlib.import_module("zephon.build_index").build_index("jsonl", folder, progress=False)
    return paths


def lines_of(path: Path) -> Iterator[str]:
    with open(path) as lines:
        yield from lines


def ours(paths: list[Path]) -> int:
    """Return the number of rows."""
    source = Packed(Stream.from_shards(paths, lines_of, transform=json.loads), ROW)
    return sum(len(batch["input_ids"]) for batch in PartitionedLoader(source, batch_size=BATCH, drop_last=False))


def zephon(folder: Path) -> int:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    work = StaticMixtureWorkSource([Dataset.from_path("text", str(folder))], MixtureSpec({"text": 1.0}), seed=0)
    rows = Pipeline(work).pack_flat(ROW, num_bins=64, algorithm="best_fit", tokens_field="input_ids", pad_token_id=0)
    batches = rows.batch(BATCH, drop_last=False).options(runner="inline")
    return sum(len(batch.to_training()["input_ids"]) for batch in batches)


def cpu_time(work: partial[int]) -> tuple[float, int]:
    start, result = time.process_time(), work()
    return time.process_time() - start, result


def streamed(run: Run) -> Iterator[Row]:
    lengths, case = lengths_of(32 * SHARD * run.scale), "Packing 32 JSONL shards of 1,024 documents, CPU time"
    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(Path(folder), lengths)
        peer = Peer("Zephon's pack_flat", partial(zephon, Path(folder)), 1, "zephon")
        works = [partial(ours, paths)] if peer.obstacle() else [partial(ours, paths), peer.work]
        best = list(map(min, zip(*([cpu_time(work) for work in works] for _ in range(3)), strict=True)))
    yield compared(case, peer.name, best[0][0], peer.obstacle() or best[1][0], peer.floor)
    fills = [f"{lengths.sum() / (rows * ROW):.2%}" for _, rows in best]
    yield Row("Their fill", peer.name, *fills, floor="99%", missed=lengths.sum() < 0.99 * best[0][1] * ROW)


def planned(lengths: np.ndarray) -> int:
    source = Packed(range(len(lengths)), ROW, lengths=lengths)
    return len(PartitionedLoader(source, batch_size=1))


def mixture(fills: list[float]) -> None:
    """Take 50 batches of four packed corpora, and note how full each is."""

    def documents(shard: int) -> Iterator[dict[str, np.ndarray]]:
        for length in np.random.default_rng(shard).lognormal(6, 1, 10**4).clip(4, 4096).astype(np.int64):
            yield {"input_ids": np.ones(length, np.int64), "labels": np.ones(length, np.int64)}

    tasks = {name: Packed(Stream.from_shards(range(64), documents, shuffle_buffer=1000), 4096) for name in "abcd"}
    source = MultiTask(tasks, weights=[1] * 4, steps_per_epoch=50, mix="sample")
    for batch in PartitionedLoader(source, batch_size=4, virtual_devices=1):
        fills.append((batch["batch"]["seq_idx"] >= 0).float().mean().item())


def rows(run: Run) -> Iterator[Row]:
    yield from streamed(run)
    peak = traced_megabytes(partial(mixture, fills := list[float]()))
    case = "Memory of 4 packed corpora of 64 shards, rows of 4,096, mixed by sample"
    yield Row(case, ours=f"{peak:.0f} MB", floor="400 MB", missed=peak > 400)
    yield Row("Their fill", ours=f"{np.mean(fills):.2%}", floor="99%", missed=bool(np.mean(fills) < 0.99))
    lengths = lengths_of(10**7)  # at either scale, since ten times as many would not fit a small machine
    seconds, count = cpu_time(partial(planned, lengths))
    peak = traced_megabytes(partial(planned, lengths))
    yield Row("Planning Packed, N=10^7", ours=duration(seconds), floor="10 s", missed=seconds > 10)
    yield Row("Its memory", ours=f"{peak:.0f} MB", floor="400 MB", missed=peak > 400)
    yield Row("Its fill", ours=f"{(fill := lengths.sum() / (count * ROW)):.2%}", floor="99.8%", missed=fill < 0.998)
    lengths = lengths_of(10**5 * run.scale)
    batches = PartitionedLoader(Bucketed(Stream(lengths.tolist()), int, max_tokens=4096), collate_fn=list)
    real = lengths.sum() / sum(len(batch) * max(batch) for batch in batches)
    yield Row(
        "Real tokens in Bucketed over a stream, 4,096 tokens", ours=f"{real:.1%}", floor="85%", missed=real < 0.85
    )
