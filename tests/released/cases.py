"""Runs whose results a release has fixed. They use the public API alone, so the same code runs on any release."""

import hashlib
import json
import random

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_distpart import (
    Balanced,
    Bucketed,
    CustomSource,
    MultiTask,
    PartitionedDataModule,
    PartitionedLoader,
    Rebalance,
    Scattered,
    Stream,
    Task,
    Uniform,
    Weighted,
)
from lightning_distpart.graph import Graph, Neighbors, Subgraph
from tests.streams import Shuffling, noisy
from tests.toys import Noisy, Recorder, make_trainer, sized

LAYOUTS = [(ranks, workers) for ranks in (1, 2, 3) for workers in (0, 2)]
SAVED_AFTER = 2
UNEVEN, EVEN = [9, 14, 3, 11, 7, 16, 8], [12] * 6


class Strided(CustomSource):
    def order(self, seed, epoch):
        return lambda positions: (positions * 7 + seed + epoch) % len(self.dataset)


def is_rare(number):
    return number % 5 == 0


def read(shard):
    number, size = shard
    return range(100 * number, 100 * number + size)


def own_share():
    rank = dist.get_rank() if dist.is_initialized() else 0
    return range(100 * rank, 100 * rank + 17 + 5 * rank)


def load():
    return list(range(41))


def shards(counts, **options):
    options = {"on_exhausted": "stop", **options}  # the default of the releases that are pinned
    return Stream.from_shards(list(enumerate(counts)), read, shuffle_buffer=8, transform=noisy, **options)


def bucketed():
    return Bucketed(Noisy(47), [20 + index % 9 for index in range(47)], max_tokens=100)


def neighbors():
    edges = [[(node * 7 + hop) % 50 for node in range(50) for hop in range(5)], sorted([*range(50)] * 5)]
    return Neighbors(Graph(edges), range(41), [2, 2])


def mixture(other, **options):
    return MultiTask({"indexed": Noisy(29), "other": other}, weights=[1, 2], steps_per_epoch=9, **options)


SOURCES = {
    "uniform": lambda: Uniform(Noisy(41)),
    "tensors": lambda: TensorDataset(torch.arange(41)),
    "several passes": lambda: Uniform(Noisy(17), num_samples=40),
    "weighted": lambda: Weighted(Noisy(41), [index % 4 for index in range(41)]),
    "weighted once": lambda: Weighted(Noisy(41), range(1, 42), replacement=False),
    "balanced": lambda: Balanced(Noisy(41), [min(index % 7, 2) for index in range(41)]),
    "custom": lambda: Strided(Noisy(41)),
    "neighbors": neighbors,
    "bucketed": bucketed,
    "scattered": lambda: Scattered(load, transform=noisy),
    "stream": lambda: Stream(Shuffling(41), transform=noisy, shuffle_buffer=8),
    "stream with steps": lambda: Stream(Shuffling(23), transform=noisy, steps_per_epoch=5),
    "rebalanced": lambda: Stream(range(41), rebalance=Rebalance(is_rare, method="over"), transform=noisy),
    "shards": lambda: shards(UNEVEN),
    "few shards": lambda: shards([25, 22]),
    "shards that repeat": lambda: shards(UNEVEN, on_exhausted="repeat"),
    "sized shards": lambda: shards(UNEVEN, sizes=UNEVEN),
    "even shards with steps": lambda: shards([13] * 6, steps_per_epoch=11),
    "presplit": lambda: Stream(own_share, presplit=True, shuffle_buffer=4, transform=noisy, on_exhausted="stop"),
    "presplit that repeats": lambda: Stream(own_share, presplit=True, on_exhausted="repeat", transform=noisy),
    "tasks": lambda: MultiTask({"a": Noisy(29), 7: Task(Noisy(13), batch_size=2)}, temperature=2),
    "loaders as tasks": lambda: MultiTask(
        {"a": DataLoader(Noisy(36), 3, shuffle=True), "b": DataLoader(Noisy(12), 2)}, max_repeats=2
    ),
    "stream as a task": lambda: mixture(Stream(Shuffling(23), transform=noisy)),
    "bucketed as a task": lambda: mixture(bucketed()),
    "neighbors as a task": lambda: mixture(neighbors()),
    "even shards as a task": lambda: mixture(shards(EVEN)),
    "sized shards as a task": lambda: mixture(shards(UNEVEN, sizes=UNEVEN)),
    "mixed by sample": lambda: mixture(Stream(Shuffling(23), transform=noisy), mix="sample"),
    "shards mixed by sample": lambda: mixture(shards(UNEVEN), mix="sample"),
}
TRAINING_ONLY = {
    "several passes",
    "weighted",
    "weighted once",
    "balanced",
    "custom",
    "stream with steps",
    "rebalanced",
    "even shards with steps",
}


def collate(samples):
    """Return the ids and the random draws apart, with one draw of its own."""
    if isinstance(samples, Subgraph):
        return {"ids": samples.seeds.tolist(), "draws": [*samples.n_id.tolist(), random.random()]}
    rows = [sample.tolist() for sample in samples]
    return {"ids": [int(row[0]) for row in rows], "draws": [*(row[1:] for row in rows), random.random()]}


def ids_and_draws(batch):
    if isinstance(batch, list):
        return batch[0].tolist(), None
    if isinstance(batch, torch.Tensor):
        return batch[:, 0].tolist(), batch[:, 1:].tolist()
    if "task" not in batch:
        return batch["ids"], batch["draws"]
    ids, draws = ids_and_draws(batch["batch"])
    return [batch["task"], ids], draws


def make_loader(name, workers, mode="train", source=None, **options):
    source = SOURCES[name]() if source is None else source
    collate_fn = None if name == "tensors" else collate
    return sized(
        PartitionedLoader,
        source,
        mode=mode,
        batch_size=3,
        seed=5,
        num_workers=workers,
        collate_fn=collate_fn,
        **options,
    )


def plain(value):
    return json.loads(json.dumps(value))


# What format version 2 adds to a state. All that version 1 holds is as it was.
ADDED_IN_VERSION_2 = {"place", "last", "ahead", "share", "start", "first_pass"}


def as_version_1(value):
    if isinstance(value, list):
        return list(map(as_version_1, value))
    if not isinstance(value, dict):
        return value
    added = ADDED_IN_VERSION_2 - {"place"} if "turns" in value or "task" in value else ADDED_IN_VERSION_2
    if "total_batches" in value:  # what the Strategy has added since
        value = {key: inner for key, inner in value.items() if key not in ("sampler", "padded", "as_ddp")}
    if value.get("version") == 3:
        value = {**value, "version": 1}
    if value.get("version") == 2:
        value, added = {**value, "version": 1}, {"shards"}
    return {key: as_version_1(inner) for key, inner in value.items() if key not in added}


def digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def run_loader(loader, passes, *, with_states=True):
    """Return this rank's ids, draws and saved state after each step."""
    seen = {"ids": [], "draws": [], "states": []}
    for _ in range(passes):
        for batch in loader:
            ids, draws = ids_and_draws(batch)
            seen["ids"].append(ids)
            seen["draws"].append(draws)
            if with_states:
                seen["states"].append(plain(loader.state_dict()))
    return seen


def run_source(name, workers):
    runs = {
        "train": run_loader(make_loader(name, workers), 2),
        "train with the tail": run_loader(make_loader(name, workers, drop_last=False), 1),
    }
    if name not in TRAINING_ONLY:
        # Presplit ranks do not evaluate in step, so they have no common state.
        runs["eval"] = run_loader(make_loader(name, workers, "eval"), 1, with_states="presplit" not in name)
    return runs


def state_in_second_epoch(name, workers):
    loader = make_loader(name, workers)
    list(loader)
    batches = iter(loader)
    for _ in range(SAVED_AFTER):
        next(batches)
    return plain(loader.state_dict())


def continuation(name, workers, state):
    loader = make_loader(name, workers)
    loader.load_state_dict(state)
    return run_loader(loader, 2, with_states=False)


class Shuffled:
    def __len__(self):
        return 29

    def __iter__(self):
        return iter(random.sample(range(41), 29))


class Ragged:
    sampler = None  # Lightning 2.5.0 asks an evaluation loader's batch sampler for one

    def __len__(self):
        return 11

    def __iter__(self):
        order = random.sample(range(41), 41)
        return (order[3 * batch : 3 * batch + 1 + batch % 3] for batch in range(11))


USERS_LOADERS = {
    "a user's sampler": lambda: {"sampler": Shuffled(), "batch_size": 3},
    "a user's batch sampler": lambda: {"batch_sampler": Ragged()},
    "WeightedRandomSampler": lambda: {"sampler": WeightedRandomSampler(range(41), 25), "batch_size": 3},
    "SubsetRandomSampler": lambda: {"sampler": SubsetRandomSampler(range(5, 30)), "batch_size": 3},
}
IN_A_TRAINER = [*USERS_LOADERS, "balanced", "shards", "stream as a task"]


class Noting(Recorder):
    def __init__(self):
        super().__init__()
        self.runs = {"train": {"ids": [], "draws": [], "states": []}, "eval": {"ids": [], "draws": [], "states": []}}

    def note(self, mode, batch):
        ids, draws = ids_and_draws(batch)
        self.runs[mode]["ids"].append(ids)
        self.runs[mode]["draws"].append(draws)

    def training_step(self, batch):
        self.note("train", batch)
        return self.loss(torch.ones(2))

    def validation_step(self, batch):
        self.note("eval", batch)


class Saving(L.Callback):
    def __init__(self, keep=None):
        self.keep = keep

    def on_train_batch_end(self, trainer, module, *_):
        path = self.keep if self.keep and trainer.global_step == SAVED_AFTER else "last.ckpt"
        trainer.save_checkpoint(path)
        entries = torch.load(path, weights_only=True).items()
        found = {key: entry for key, entry in entries if isinstance(entry, dict) and "lightning_distpart" in entry}
        module.runs["train"]["states"].append(plain(found))
        trainer.strategy.barrier()  # the next save must wait until every rank has read this one


def run_trainer(name, workers, *, keep=None, ckpt_path=None):
    L.seed_everything(5, verbose=False)
    model, options = Noting(), {"max_epochs": 2, "callbacks": [Saving(keep)]}
    loading = {"num_workers": workers, "collate_fn": collate}
    if name in USERS_LOADERS:
        loaders = [DataLoader(Noisy(41), **USERS_LOADERS[name](), **loading) for _ in range(2)]
        make_trainer(strategy="ddp_partitioned", **options).fit(model, *loaders, ckpt_path=ckpt_path)
    else:
        data = PartitionedDataModule(SOURCES[name](), Noisy(7), batch_size=3, **loading)
        make_trainer(**options).fit(model, data, ckpt_path=ckpt_path)
    return model.runs


def differing(found, pinned):
    """Return the names of the runs that differ. A stream's state has had another form since format version 4."""

    def compared(name, run):
        ids, draws, states = run.split() if isinstance(run, str) else run.values()
        is_stream = any(word in name for word in ("stream", "shards", "presplit", "rebalanced", "mixed by sample"))
        return ids, draws, None if is_stream else states

    assert found.keys() == pinned.keys()
    return {name for name in found if compared(name, found[name]) != compared(name, pinned[name])}


def digests(runs_of_ranks, fields=("ids", "draws", "states")):
    """Return one digest for each field, over all steps of all ranks."""
    return {field: digest(as_version_1([run[field] for run in runs_of_ranks])) for field in fields}
