"""A preview is compared with what real loaders deliver."""

import itertools
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_distpart import (
    Balanced,
    Bucketed,
    CustomSource,
    MultiTask,
    PartitionAudit,
    PartitionedLoader,
    Rebalance,
    Scattered,
    Stream,
    StreamError,
    Task,
    Uniform,
    Weighted,
    preview,
)
from lightning_distpart.graph import Graph, Neighbors
from tests.ranks import run_ranks
from tests.toys import fit, flat, sized

LABELS = ["common"] * 40 + ["rare"] * 10
LENGTHS = [5 + index * 7 % 40 for index in range(50)]
SHARDS = [range(start, start + size) for start, size in zip(range(0, 700, 100), [9, 24, 3, 11, 7, 16, 5], strict=True)]


class Unreadable:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        raise AssertionError("a sample was loaded")


class ByLength(CustomSource):
    def order(self, seed, epoch):
        return np.roll(np.argsort(LENGTHS, kind="stable"), seed % 5 + epoch)


def shards(**options):
    return Stream.from_shards(SHARDS, iter, shuffle_buffer=4, **options)


SOURCES = {
    "uniform": Uniform,
    "several passes": partial(Uniform, num_samples=110),
    "weighted": lambda data: Weighted(data, range(50)),
    "balanced": lambda data: Balanced(data, LABELS),
    "custom": ByLength,
    "a user's tasks": lambda data: MultiTask(
        {"a": ByLength(data), "b": DataLoader(data, 2, sampler=SubsetRandomSampler(range(30, 50)), collate_fn=list)}
    ),
    "bucketed": lambda data: Bucketed(data, LENGTHS, max_tokens=90),
    "scattered": lambda data: Scattered(lambda: data),
    "stream": lambda _: Stream(range(50), shuffle_buffer=8),
    "stream with a wide tail": lambda _: Stream(range(55)),
    "stream with steps": lambda _: Stream(range(30), steps_per_epoch=2),
    "shards": lambda _: shards(),
    "refilled shards": lambda _: shards(on_exhausted="repeat"),
    "sized shards": lambda _: shards(sizes=list(map(len, SHARDS))),
    "tasks": lambda data: MultiTask({"a": Task(data, batch_size=2), "b": Weighted(data, range(50))}, temperature=2),
    "mixed": lambda data: MultiTask(
        {"a": data, "b": Stream(range(9))}, weights=[2, 1], steps_per_epoch=4, mix="sample"
    ),
    "tasks of all kinds": lambda data: MultiTask(
        {"a": Bucketed(data, LENGTHS, max_tokens=90), "b": shards(), "c": Stream(range(20))},
        weights=lambda epoch: [1, 2 + epoch, 1],
        steps_per_epoch=9,
    ),
}


def samples_in(batch):
    if not isinstance(batch, dict):
        return batch
    tasks = batch["task"] if isinstance(batch["task"], list) else itertools.repeat(batch["task"])
    return list(zip(tasks, batch["batch"], strict=False))


OPTIONS = {"workers": {"batch_size": 4, "num_workers": 2}, "whole tail": {"global_batch_size": 12, "drop_last": False}}
QUICK = {
    "workers": ("shards", "tasks of all kinds"),
    "whole tail": ("weighted", "bucketed", "scattered", "stream", "mixed"),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, id=f"{name}, {kind}", marks=() if name in QUICK[kind] else pytest.mark.slow)
        for name in SOURCES
        for kind, options in OPTIONS.items()
    ],
)
def test_it_shows_what_real_ranks_get(name, options):
    def job(rank):
        loader, epochs = sized(PartitionedLoader, SOURCES[name](range(50)), seed=7, collate_fn=list, **options), []
        for _ in range(2):
            epochs.append(list(map(samples_in, loader)))
        return epochs

    ranks = run_ranks(3, job)
    plan = sized(preview, SOURCES[name](Unreadable()), world_size=3, epochs=2, seed=7, **options)
    for epoch, shown in enumerate(plan.epochs):
        batches = [rank[epoch] for rank in ranks]
        drawn = flat(flat(batches))
        assert (shown.steps, shown.samples_by_rank) == (len(batches[0]), [len(flat(rank)) for rank in batches])
        if name not in ("stream with steps", "mixed", "tasks of all kinds"):
            assert (shown.unique, shown.repeated) == (len(set(drawn)), len(drawn) - len(set(drawn)))
        if size := {"uniform": 50, "bucketed": 50, "scattered": 50, "stream": 50, "shards": 75, "sized shards": 75}.get(
            name
        ):
            assert shown.dropped == size - len(set(drawn))
        for step in range(shown.steps):
            assert plan.samples(step, step % 3, epoch=epoch) == batches[step % 3][step]
        with pytest.raises(ValueError, match=f"Epoch {epoch} has {shown.steps} steps"):
            plan.samples(shown.steps, epoch=epoch)
    assert plan.samples(plan.epochs[0].steps) == flat(rank[1][0] for rank in ranks)


def all_batches(plan, world_size):
    return [plan.samples(step, rank) for step in range(plan.epochs[0].steps) for rank in range(world_size)]


@pytest.mark.parametrize(
    ("source", "given"),
    [
        (Balanced(Unreadable(), LABELS), {"lengths": LENGTHS}),
        (Weighted(Unreadable(), range(50)), {"labels": LABELS, "lengths": torch.tensor(LENGTHS)}),
        (Bucketed(Unreadable(), LENGTHS, max_tokens=90), {"labels": LABELS}),
        (Stream(range(50), rebalance=Rebalance(LABELS.__getitem__)), {"lengths": LENGTHS.__getitem__}),
    ],
)
def test_shares_and_padding(source, given):
    plan = sized(preview, source, world_size=2, batch_size=4, drop_last=False, **given)
    batches = all_batches(plan, 2)
    counts = Counter(LABELS[index] for index in flat(batches))
    assert plan.epochs[0].shares == {label: count / counts.total() for label, count in counts.items()}
    padded = sum(len(batch) * max(LENGTHS[index] for index in batch) for batch in batches)
    assert plan.epochs[0].padding == pytest.approx(1 - sum(LENGTHS[index] for index in flat(batches)) / padded)


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_task_shares(mix):
    tasks = MultiTask({"big": range(900), "small": range(100)}, temperature=2, mix=mix)
    plan = preview(tasks, world_size=5, batch_size=2)
    assert plan.epochs[0].shares == {"big": 0.75, "small": 0.25}
    assert "small  10.0%        25.0%" in repr(plan) and "<td>25.0%</td>" in plan._repr_html_()


def test_shares_are_shown_for_each_epoch():
    tasks = MultiTask({"a": range(100), "b": range(100)}, weights=lambda epoch: [1 - epoch, epoch])
    assert "a     50.0%        100.0%   0.0%" in repr(preview(tasks, world_size=2, batch_size=4, epochs=2))


def test_a_graphs_samples_are_its_seed_nodes():
    source = Neighbors(Graph([[0], [1]], labels=np.arange(40) // 30), np.arange(40) >= 20, [2])
    for given in (source, MultiTask({"graph": source})):
        batch = next(iter(PartitionedLoader(given, batch_size=5, rank=1, world_size=2)))
        seeds = batch.seeds.tolist() if given is source else [("graph", seed) for seed in batch["batch"].seeds.tolist()]
        assert preview(given, world_size=2, batch_size=5).samples(0, 1) == seeds
    assert preview(source, world_size=2, batch_size=5).epochs[0].shares == {0: 0.5, 1: 0.5}


def test_a_huge_run_is_answered_without_going_through_it():
    plan = preview(range(10**12), world_size=512, global_batch_size=4096, seed=3)
    assert (plan.epochs[0].steps, plan.epochs[0].unique) == (10**12 // 4096, 10**12)
    loader = PartitionedLoader(range(10**12), rank=3, world_size=512, global_batch_size=4096, seed=3)
    loader.load_state_dict(loader.state_dict() | {"epoch": 5, "position": 1234 * 4096})
    assert plan.samples(5 * plan.epochs[0].steps + 1234, rank=3) == next(iter(loader)).tolist()


@pytest.mark.parametrize(
    "source", [Stream(itertools.count), Stream.from_shards(range(4), itertools.count)], ids=["whole", "shards"]
)
def test_an_endless_stream_is_cut_off_and_says_so(source):
    plan = preview(source, world_size=4, batch_size=5, epochs=2, max_samples=100)
    assert [(epoch.steps, epoch.dropped) for epoch in plan.epochs] == [(5, None)]
    assert "stops after 5 steps" in repr(plan)
    assert len(plan.samples(0, epoch=1)) == 20


def test_counts_that_max_samples_cuts_short_are_not_given():
    plan = preview(Balanced(range(50), LABELS, num_samples=10**12), world_size=2, batch_size=5, max_samples=100)
    assert (plan.epochs[0].steps, plan.epochs[0].unique) == (10**11, None) and "first 10 steps" in repr(plan)


def test_it_logs_nothing_and_leaves_the_generators_alone(caplog):
    before = torch.get_rng_state()
    assert "leaves out a pass's last 3 samples" in repr(preview(shards(), world_size=3, batch_size=4))
    assert not caplog.records and torch.equal(before, torch.get_rng_state())


def test_it_needs_no_other_rank_inside_a_process_group():
    def job(rank):
        return rank or [
            sized(preview, SOURCES[name](range(50)), world_size=3, batch_size=4).epochs[0].steps for name in SOURCES
        ]

    assert min(run_ranks(2, job, timeout=30)[0]) > 0


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (range(50), {"batch_size": 40}, "smaller than one global batch of 80"),
        (Stream(range(50)), {"global_batch_size": 5}, "cannot be divided among 2"),
        (range(50), {}, "No batch size"),
        (range(50), {"batch_size": 2, "epochs": 0}, "epochs must be at least 1"),
        (range(50), {"batch_size": 2, "labels": [0]}, "Got 1 labels"),
        (Stream(range(50)), {"batch_size": 2, "labels": LABELS}, "functions of a sample"),
        (MultiTask({"a": range(50)}), {"batch_size": 2, "labels": LABELS}, "one task alone"),
        (Stream(range(50), presplit=True), {"batch_size": 2}, "cannot be previewed"),
        (Stream.from_shards([9, 9, None], range), {"batch_size": 2}, "Reading shard 2 failed"),
    ],
)
def test_bad_input(source, options, message):
    with pytest.raises((ValueError, TypeError, StreamError), match=message):
        preview(source, world_size=2, **options)


def heights(axes):
    return {bars.get_label(): [bar.get_height() for bar in bars] for bars in axes.containers}


def test_the_plot():
    plan = preview(Balanced(range(50), LABELS, num_samples=43), world_size=2, batch_size=20, lengths=LENGTHS)
    figure, (ranks, epochs, shares, tokens) = plan.plot()
    figure.savefig("plot.png")
    assert heights(ranks) == {"samples": [20, 20]} and heights(shares)["in the data"] == [0.8, 0.2]
    assert heights(epochs)["dropped"] == [3]
    assert heights(tokens)["padding"] == pytest.approx([100 * plan.epochs[0].padding])


@pytest.mark.parametrize("kind", ["uniform", "balanced", "stream", "starved"])
def test_of_many_classes_the_rarest_and_the_largest_are_shown(kind):
    sizes = 1 + (np.arange(100) * 37 + 50) % 100
    labels = np.repeat(np.arange(100), sizes)
    data = range(len(labels))
    middling = int(np.flatnonzero(sizes == 50)[0])
    source, given = {
        "uniform": (data, labels),
        "balanced": (Balanced(data, labels), None),
        "stream": (Stream(data), labels.tolist().__getitem__),
        "starved": (Weighted(data, 1.0 * (labels != middling), num_samples=10**5), labels),
    }[kind]
    plan = preview(source, world_size=2, batch_size=25, labels=given)
    *rows, rest = repr(plan).split("\n\n")[1].splitlines()[1:]
    in_table = [int(row.split()[0]) for row in rows]
    in_plot = [int(label.get_text()) for label in plan.plot()[1][2].get_xticklabels()]
    assert in_plot == in_table == sorted(in_table) and rest.startswith("80 more")
    rarest = [*range(1, 10), 50 if kind == "starved" else 10]
    assert sorted(sizes[in_table]) == [*rarest, *range(91, 101)]


def test_the_audits_plot():
    def job(rank):
        audit = PartitionAudit(on_violation="warn")
        fit(DataLoader(range(8), batch_size=2), callbacks=[audit], use_distributed_sampler=False)
        return audit.report

    figure, (checks, ranks) = run_ranks(2, job)[0].plot()
    figure.savefig("plot.png")
    assert heights(ranks) == {"its own": [0, 0], "overlap": [8, 8], "repeated": [0, 0]}
    (failure,) = next(marks for marks in checks.collections if marks.get_label() == "failed").get_offsets()
    assert checks.get_yticklabels()[int(failure[1])].get_text() == "overlap"


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        preview(range(8), world_size=2, batch_size=2).plot()
