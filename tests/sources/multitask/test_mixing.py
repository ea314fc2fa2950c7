import itertools
import json
import multiprocessing
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

from lightning_distpart import (
    Balanced,
    Bucketed,
    MultiTask,
    PartitionedLoader,
    RankMismatchError,
    ResumeError,
    Stream,
    Task,
    Uniform,
    Weighted,
    testing,
)
from lightning_distpart.order.blend import Blend
from tests.streams import Counting, Shuffling, noisy, ranks_of, sweep
from tests.toys import Noisy, flat, ids_of


def samples_of(batch):
    ids = ids_of(batch["batch"])
    return list(zip(batch["task"] if isinstance(batch["task"], list) else [batch["task"]] * len(ids), ids, strict=True))


def drawn(loader, steps=None):
    return flat(map(samples_of, itertools.islice(loader, steps)))


def steps_by_task(source, epochs=1, **options):
    loader = PartitionedLoader(source, **{"batch_size": 1} | options)
    return [Counter(batch["task"] for batch in loader) for _ in range(epochs)]


def sized(*sizes):
    return {name: range(size) for name, size in zip("abcde", sizes, strict=False)}


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((900, 100), {"temperature": 2, "steps_per_epoch": 400}, [300, 100]),
        ((900, 100), {}, [900, 100]),
        ((900, 100), {"temperature": float("inf")}, [500, 500]),
        ((900, 100), {"size_cap": 300}, [750, 250]),
        ((900, 100), {"weights": {"b": 4, "a": 1}}, [200, 800]),
        ((100, 200, 300, 400, 500), {"max_repeats": 1, "steps_per_epoch": 1000}, [100, 200, 700 / 3, 700 / 3, 700 / 3]),
    ],
)
def test_shares(sizes, options, expected):
    epochs = steps_by_task(MultiTask(sized(*sizes), **options), 3)
    assert [sum(epochs, Counter())[name] / 3 for name in "abcde"[: len(sizes)]] == pytest.approx(expected)


@settings(max_examples=30)
@given(st.lists(st.floats(1e-3, 1), min_size=2, max_size=5), st.integers(1, 12))
def test_shares_hold_to_one_step_over_the_run(weights, steps):
    total = Counter()
    for epoch, counts in enumerate(
        steps_by_task(MultiTask(sized(*[9] * len(weights)), weights=weights, steps_per_epoch=steps), 6), 1
    ):
        total += counts
        assert all(
            abs(total[n] - epoch * steps * w / sum(weights)) <= 1 for n, w in zip("abcde", weights, strict=False)
        )


def test_a_tiny_share_gets_its_turn_and_weights_may_follow_the_epoch():
    assert sum(steps_by_task(MultiTask(sized(9, 9), weights=[99, 1], steps_per_epoch=5), 40), Counter())["b"] == 2
    source = MultiTask(sized(9, 9), weights=lambda epoch: {"a": epoch, "b": 2 - epoch})
    assert steps_by_task(source, 3) == [{"b": 18}, {"a": 9, "b": 9}, {"a": 18}]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=7).filter(any), st.integers(0, 99))
def test_the_blend_counts_what_lies_before_a_position(counts, key):
    blend = Blend(np.array(counts), key)
    groups = blend(np.arange(sum(counts)))[0]
    for position in range(sum(counts) + 1):
        assert blend.counts_before(position).tolist() == np.bincount(groups[:position], minlength=len(counts)).tolist()


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_each_task_keeps_its_place_and_the_order_is_fresh(mix):
    loader = PartitionedLoader(MultiTask(sized(120, 10), weights=[1, 1], steps_per_epoch=20, mix=mix), batch_size=4)
    epochs = [drawn(loader) for _ in range(3)]
    large, small = ([index for task, index in flat(epochs) if task == name] for name in "ab")
    assert sorted(large) == list(range(120))
    passes = {tuple(small[start : start + 10]) for start in range(0, 120, 10)}
    assert len(passes) == 12 and all(sorted(order) == list(range(10)) for order in passes)
    assert len({tuple(task for task, _ in epoch) for epoch in epochs}) == 3


def test_no_rank_is_stuck_with_one_task():
    for loader in ranks_of(lambda: MultiTask(sized(400, 400), mix="sample"), 2, batch_size=1):
        assert Counter(task for task, _ in drawn(loader))["a"] == pytest.approx(200, abs=40)


def every_kind(**options):
    return MultiTask(
        {
            "uniform": Noisy(30),
            "weighted": Weighted(Noisy(9), range(9)),
            "balanced": Balanced(Noisy(12), [0] * 9 + [1] * 3),
            "stream": Stream(Shuffling(17), transform=noisy, shuffle_buffer=4),
        },
        **{"weights": [3, 1, 1, 2], "steps_per_epoch": 5} | options,
    )


def with_lengths():
    return MultiTask({"long": Bucketed(Noisy(40), range(1, 41), max_tokens=80), "own": Task(Noisy(9), batch_size=2)})


@pytest.mark.slow
@sweep("make", [every_kind, lambda: every_kind(mix="sample"), with_lengths], quick=[1])
def test_conformance(make):
    testing.assert_source_conforms(make)


@pytest.mark.parametrize("mix", ["step", "sample"])
@sweep("workers", [0, 2], quick=[0])
def test_another_batch_size_or_a_cut_epoch_keeps_each_tasks_place(mix, workers):
    def loader(batch_size):
        return PartitionedLoader(every_kind(mix=mix, steps_per_epoch=9), batch_size=batch_size, num_workers=workers)

    unbroken, stopped, resumed = loader(4), loader(4), loader(3)
    expected, samples = flat(drawn(unbroken) for _ in range(4)), drawn(stopped, 4)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    samples += drawn(resumed) + drawn(resumed, 3)
    resumed.set_epoch(2)
    samples += drawn(resumed)
    for name in every_kind().tasks:
        ours, theirs = ([index for task, index in run if task == name] for run in (samples, expected))
        assert ours and ours == theirs[: len(ours)]


@pytest.mark.parametrize("policy", ["raise", "restart"])
def test_changed_tasks(policy):
    def loader(*sizes, **options):
        return PartitionedLoader(
            MultiTask(sized(*sizes), weights=[1] * len(sizes), steps_per_epoch=6), batch_size=2, **options
        )

    stopped, extended = loader(12, 8), loader(12, 8, 5, on_data_change=policy)
    drawn(stopped, 2)
    with pytest.raises(ResumeError, match="b: size was 8 and is now 9"):
        loader(12, 9).load_state_dict(stopped.state_dict())
    samples = drawn(stopped, 6)
    with pytest.warns(match=r"saved: tasks was 'a, b' and is now 'a, b, c'\.$"):
        extended.load_state_dict(stopped.state_dict())
    samples += drawn(extended) + drawn(extended)
    expected = flat(drawn(unbroken) for unbroken in [loader(12, 8)] * 3)
    assert [s for s in samples if s[0] == "a"] == [s for s in expected if s[0] == "a"][:10]


def test_a_dict_of_dataloaders_keeps_its_settings():
    loaders = {
        "in order": DataLoader(range(6), batch_size=3, collate_fn=tuple),
        "weighted": DataLoader(range(4), batch_size=2, sampler=WeightedRandomSampler([0, 0, 1, 0], 4)),
        "subset": DataLoader(range(9), batch_size=1, sampler=SubsetRandomSampler([7, 8])),
    }
    batches = list(PartitionedLoader(MultiTask(loaders, weights=[1, 1, 1])))
    by_task = {name: [batch["batch"] for batch in batches if batch["task"] == name] for name in loaders}
    assert by_task["in order"] == list(loaders["in order"])
    assert [ids_of(batch) for batch in by_task["weighted"]] == [[2, 2]] * 2
    assert sorted(map(ids_of, by_task["subset"])) == [[7], [8]]


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_evaluation_gives_every_task_once_and_resumes(mix):
    def ranks():
        tasks = {"a": range(13), "b": Counting(7), 3: Uniform(range(3))}
        return ranks_of(lambda: MultiTask(tasks, temperature=5, mix=mix), 2, mode="eval", batch_size=3)

    steps = [flat(map(samples_of, step)) for step in zip(*ranks(), strict=True)]
    assert flat(steps) == [(name, index) for name, size in (("a", 13), ("b", 7), (3, 3)) for index in range(size)]
    for count in range(len(steps) + 1):
        stopped, resumed = ranks()[0], ranks()[0]
        before = drawn(stopped, count)
        resumed.load_state_dict(stopped.state_dict())
        assert before + drawn(resumed) == drawn(ranks()[0])


def test_one_pool_of_workers_serves_a_hundred_tasks():
    tasks = {f"task {n}": Stream(range(9)) if n % 2 else range(9) for n in range(100)}
    loader = PartitionedLoader(MultiTask(tasks, weights=[1] * 100, steps_per_epoch=200), batch_size=2, num_workers=2)
    before = set(multiprocessing.active_children())
    assert len({task for task, _ in drawn(loader)}) == 100
    assert len(set(multiprocessing.active_children()) - before) == 2


def load(source, **options):
    return list(PartitionedLoader(source, **{"batch_size": 2} | options))


def unseeded():
    return MultiTask(
        {"a": Stream(lambda: random.Random().sample(range(99), 99))}, weights=[1], steps_per_epoch=9, mix="sample"
    )


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: MultiTask([range(3)]), TypeError, "dict from name to source"),
        (lambda: MultiTask({}), ValueError, "at least one task"),
        (lambda: MultiTask({"a": []}), ValueError, "Task 'a'.*empty"),
        (lambda: MultiTask(sized(3, 3), weights={"a": 1}), ValueError, r"lack or add \['b'\]"),
        (lambda: MultiTask(sized(3, 3), weights=[1, 1], temperature=2), ValueError, "weights and temperature"),
        (lambda: MultiTask(sized(3), temperature=0), ValueError, "positive"),
        (lambda: load(MultiTask({"a": Counting(3)})), ValueError, "'a' is a stream.*weights= or schedule="),
        (lambda: load(MultiTask(sized(8), max_repeats=1, steps_per_epoch=5)), ValueError, "at most 4"),
        (lambda: load(MultiTask(sized(8)), batch_size=None), ValueError, "Task 'a': No batch size"),
        (lambda: load(MultiTask({"a": Weighted([1], [1])}), mode="eval"), ValueError, "task 'a', Weighted draws"),
        (lambda: MultiTask({"a": Bucketed([1], [1], max_tokens=2)}, mix="sample"), ValueError, "is Bucketed"),
        (lambda: MultiTask({"a": Task([1], batch_size=2), "b": [1]}, mix="sample"), ValueError, "one batch size"),
        (lambda: MultiTask({"a": DataLoader([1], batch_sampler=[[0]])}), TypeError, "Task 'a'.*PyTorch's own samplers"),
        (lambda: load(unseeded(), num_workers=2), RankMismatchError, "workers of rank 0"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_tasks_that_share_a_dataset_each_tell_it_their_own_pass():
    class Told(Noisy):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch

    dataset = Told(10)
    tasks = {"a": Subset(dataset, range(8)), "b": Subset(dataset, [8, 9])}
    samples = drawn(PartitionedLoader(MultiTask(tasks, weights=[1, 1], steps_per_epoch=16), batch_size=2))
    assert [epoch for task, epoch in samples if task == "a"] == [0] * 8 + [1] * 8
