"""Any order under any batching, and mixtures inside mixtures."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from lightning_distpart import (
    Balanced,
    Bucketed,
    CustomSource,
    Grouped,
    MultiTask,
    Packed,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Scattered,
    Stream,
    Task,
    Uniform,
    Weighted,
    preview,
    sample_ids,
    testing,
)
from tests.audit.projects import AnyBatch
from tests.documents import Documents, documents_in, length_of, lengths_of
from tests.ranks import run_ranks
from tests.resumes import Learner, assert_exact_resumes
from tests.streams import ranks_of
from tests.toys import Noisy, fit, flat, ids_of, sized

SIZE = 120
LENGTHS = np.array(lengths_of(range(SIZE)))
LABELS = np.minimum(np.arange(SIZE) % 10, 2)  # 10%, 10% and 80%
WEIGHTS = LENGTHS * (np.arange(SIZE) % 5 > 0)


class Shuffled(CustomSource):
    def order(self, seed, epoch):
        return np.random.default_rng([seed, epoch]).permutation(self.num_samples)


ORDERS = {
    "unshuffled": lambda data: Uniform(data, shuffle=False),
    "fewer": lambda data: Uniform(data, num_samples=90),
    "weighted": lambda data: Weighted(data, WEIGHTS),
    "balanced": lambda data: Balanced(data, LABELS),
    "custom": Shuffled,
}
KEYS = np.arange(SIZE) % 7
BATCHERS = {
    "bucketed": lambda order: Bucketed(order(Noisy(SIZE)), LENGTHS, max_tokens=120),
    "packed": lambda order: Packed(order(Documents(SIZE)), 20, lengths=LENGTHS),
    "one key": lambda order: Grouped(order(Noisy(SIZE)), np.minimum(KEYS, 2)),
    "groups": lambda order: Grouped(order(Noisy(SIZE)), np.arange(SIZE) % 13, per_group=2),
}
PAIRS = pytest.mark.parametrize(("outer", "inner"), list(itertools.product(BATCHERS, ORDERS)))


def pair(outer, inner):
    return BATCHERS[outer](ORDERS[inner])


def drawn_in(batch):
    """A split document counts by its first piece."""
    if not isinstance(batch, dict):
        return ids_of(batch)
    return (batch["input_ids"][batch["input_ids"] % 100 == 1] // 100).tolist()


@PAIRS
@pytest.mark.sweep(every=13)
def test_every_pair_conforms(outer, inner):
    testing.assert_source_conforms(lambda: pair(outer, inner), global_batch_size=12)


@pytest.mark.parametrize("outer", BATCHERS)
@pytest.mark.parametrize("inner", ["weighted", "balanced"])
@pytest.mark.sweep(every=8)
def test_shares_hold_although_each_epoch_leaves_draws_out(outer, inner):
    ranks = ranks_of(lambda: pair(outer, inner), 3, global_batch_size=12)
    drawn = []
    for _ in range(100):
        epoch = [list(loader) for loader in ranks]
        assert {len(batches) for batches in epoch} == {len(ranks[0])}
        drawn += flat(map(drawn_in, flat(epoch)))
    chances = WEIGHTS if inner == "weighted" else 1 / np.bincount(LABELS)[LABELS]
    assert set(drawn) == set(np.flatnonzero(chances))
    for trait in (LABELS, LENGTHS // 8, np.minimum(KEYS, 2)):
        expected = np.bincount(trait, chances) / chances.sum()
        assert np.bincount(trait[drawn]) / len(drawn) == pytest.approx(expected, abs=0.02)


def test_the_batches_keep_their_rule():
    for _ in range(1, 4):
        for batch in PartitionedLoader(pair("bucketed", "weighted"), seed=_):
            assert len(batch) * LENGTHS[ids_of(batch)].max() <= 120
        for batch in PartitionedLoader(pair("one key", "balanced"), batch_size=8, seed=_):
            assert len(batch) == 8 and len(set(np.minimum(KEYS, 2)[ids_of(batch)])) == 1
        for batch in PartitionedLoader(pair("groups", "weighted"), batch_size=12, seed=_):
            assert list(Counter(index % 13 for index in ids_of(batch)).values()) == [2] * 6


def test_as_many_classes_as_a_batch_holds_are_all_in_each():
    source = Grouped(Balanced(range(SIZE), LABELS, num_samples=100), LABELS, per_group=4)
    assert {tuple(np.bincount(LABELS[batch])) for batch in PartitionedLoader(source, batch_size=12)} == {(4, 4, 4)}


def test_a_key_whose_share_cannot_hold_is_refused():
    source = Grouped(Weighted(range(SIZE), [1] * SIZE, num_samples=600), LABELS, per_group=4)
    with pytest.raises(ValueError, match=r"needs 3 different keys.* 2 in \d\d% of its draws"):
        list(PartitionedLoader(source, batch_size=12))


@pytest.mark.parametrize("outer", ["bucketed", "packed", "grouped"])
def test_a_curriculum_keeps_its_order(outer):
    class Backwards(CustomSource):
        def order(self, seed, epoch):
            return range(self.num_samples)[::-1]

    size = 6000
    source = {
        "bucketed": lambda: Bucketed(Backwards(Noisy(size)), lengths_of(range(size)), max_tokens=120),
        "packed": lambda: Packed(Backwards(Documents(size)), 24, lengths=lengths_of(range(size))),
        "grouped": lambda: Grouped(Backwards(Noisy(size)), np.arange(size) % 3),
    }[outer]()
    drawn = flat(map(drawn_in, sized(PartitionedLoader, source, batch_size=8, drop_last=False)))
    assert sorted(drawn) == list(range(size)) and np.corrcoef(drawn, range(size))[0, 1] < -0.9


@pytest.mark.parametrize("outer", ["bucketed", "packed", "one key"])
def test_evaluation_takes_each_sample_once_or_refuses(outer):
    ranks = ranks_of(lambda: pair(outer, "unshuffled"), 3, batch_size=4, mode="eval", seed=3)
    assert sorted(flat(map(drawn_in, flat(ranks)))) == list(range(SIZE))
    with pytest.raises(ValueError, match="Weighted draws at random"):
        PartitionedDataModule(val=pair(outer, "weighted"))


def test_an_epoch_whose_draws_make_more_batches_is_thinned_all_through_and_says_so(caplog):
    class Harder(CustomSource):
        def order(self, seed, epoch):
            return np.arange(400) // (1 if epoch else 4)

    loader = PartitionedLoader(Bucketed(Harder(range(400)), np.arange(400) // 2 + 5, max_tokens=1000))
    list(loader)
    assert not caplog.text
    drawn = Counter(index // 100 for _ in range(60) for batch in loader for index in batch.tolist())
    assert max(drawn.values()) < 1.4 * min(drawn.values()) and len(drawn) == 4
    assert "takes about 0.3 times the 400 draws" in caplog.text and loader.sampler.ledger.dropped > 200


@pytest.mark.parametrize("order", [Balanced, lambda data, keys: Weighted(data, 1 / np.bincount(keys)[keys])])
def test_a_group_hardly_ever_pairs_a_sample_with_itself(order):
    keys = np.repeat(np.arange(50), [5, 10, 20, 40, 8] * 10)
    loader = PartitionedLoader(Grouped(order(range(len(keys)), keys), keys, per_group=4), batch_size=32)
    groups = torch.cat(list(loader)).view(-1, 4).tolist()
    assert sum(len(set(group)) < 4 for group in groups) <= (0 if order is Balanced else 0.2 * len(groups))


def test_substitutes_follow_assigned_weights():
    class Unreadable(Noisy):
        def __getitem__(self, index):
            assert index != 3
            return super().__getitem__(index)

    source = Weighted(Unreadable(40), [1] * 40, num_samples=400)
    loader = PartitionedLoader(Bucketed(source, [5] * 40, max_tokens=20), max_bad_samples=1)
    list(loader)
    source.weights = np.arange(40) < 10
    assert set(flat(map(ids_of, loader))) == set(range(10)) - {3}


def test_a_plain_shuffle_is_the_dataset_itself():
    wrapped, bare = (PartitionedLoader(BATCHERS["bucketed"](order)) for order in (Uniform, lambda data: data))
    assert list(map(ids_of, wrapped)) == list(map(ids_of, bare))


def test_a_document_that_is_drawn_twice_is_augmented_anew_and_its_pieces_alike():
    source = Packed(Weighted(Documents(4), [0, 0, 0, 1], num_samples=20), 11, lengths=lengths_of(range(4)))
    noise = Counter(flat(batch["noise"].flatten().tolist() for batch in PartitionedLoader(source, batch_size=1)))
    assert list(noise.values()) == [length_of(3)] * 20


@pytest.mark.parametrize("outer", BATCHERS)
def test_a_sample_of_weight_0_is_no_substitute(outer, monkeypatch):
    for kind in (Noisy, Documents):

        def read(self, index, read=kind.__getitem__):
            assert index % 4 != 1
            return read(self, index)

        monkeypatch.setattr(kind, "__getitem__", read)
    loader = sized(PartitionedLoader, pair(outer, "weighted"), batch_size=4, max_bad_samples=30)
    drawn = flat(map(drawn_in, loader))
    assert len(drawn) > 60 and WEIGHTS[drawn].all()


class Naming(AnyBatch):
    def training_step(self, batch):
        self.batches.append(sample_ids(self.trainer))
        inner = batch["batch"] if isinstance(batch, dict) and "task" in batch else batch
        names = [id_[1] for id_ in self.batches[-1]] if inner is not batch else self.batches[-1]
        assert names == (documents_in(inner) if isinstance(inner, dict) else ids_of(inner))
        return self.weight * 1


@PAIRS
@pytest.mark.sweep(every=13)
def test_real_ranks_pass_the_audit_and_take_what_preview_shows(outer, inner):
    options = {"global_batch_size": 12, "virtual_devices": 3, "seed": 4}

    def job(rank):
        data = sized(PartitionedDataModule, pair(outer, inner), num_workers=rank, **options)
        model = fit(data, Naming(), callbacks=[audit := PartitionAudit()], max_epochs=2)
        return model.batches, [v.status for entry in audit.report.passes for v in entry.checks.values()]

    (first, statuses), (second, _) = run_ranks(2, job)
    plan = sized(preview, pair(outer, inner), world_size=2, **options)
    assert second == [plan.samples(step, rank=1) for step in range(len(second))]
    assert len(first) == 2 * len(second) == 4 * plan.epochs[0].steps and not {"failed", "warning"} & set(statuses)


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_packed_draws_as_tasks(mix):
    def make():
        return MultiTask(
            {"a": pair("packed", "weighted"), "b": pair("packed", "balanced")}, mix=mix, steps_per_epoch=40
        )

    model = fit(PartitionedDataModule(make(), batch_size=4, seed=0, num_workers=1), Naming(), max_epochs=2)
    plan = preview(make(), world_size=1, batch_size=4)
    assert [plan.samples(step) for step in (0, 45, 79)] == [model.batches[step] for step in (0, 45, 79)]
    assert all(WEIGHTS[row].all() for task, row in flat(model.batches) if task == "a")


def nested(mix="step", **code):
    inner = MultiTask(
        {"python": Noisy(30), "c": Stream(range(9), transform=Noisy(9).__getitem__)}, weights=[3, 1], **code
    )
    return MultiTask({"code": inner, "text": Balanced(Noisy(SIZE), LABELS)}, weights=[1, 1], steps_per_epoch=8, mix=mix)


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_nested_shares_multiply_and_a_task_is_named_by_its_path(mix):
    batches = list(PartitionedLoader(nested(mix), batch_size=2))
    names = [name for batch in batches for name in ([batch["task"]] * 2 if mix == "step" else batch["task"])]
    assert Counter(names) == {"code/python": 6, "code/c": 2, "text": 8}
    shares = preview(nested(mix), world_size=2, batch_size=1).epochs[0].shares
    assert shares == {"code/python": 0.375, "code/c": 0.125, "text": 0.5}


@pytest.mark.parametrize("mix", ["step", "sample"])
@pytest.mark.slow
def test_nested_mixtures_conform(mix):
    testing.assert_source_conforms(lambda: nested(mix))


def test_an_inner_mixture_has_its_own_rule_and_passes_its_tasks_settings_on():
    deepest = MultiTask({"x": range(100), "y": Task(range(900), batch_size=5)}, temperature=2)
    source = MultiTask({"a": Task(MultiTask({"b": deepest}), batch_size=2, collate_fn=tuple), "c": range(3000)})
    loader = PartitionedLoader(source, batch_size=10)
    counts = Counter((batch["task"], len(batch["batch"]), type(batch["batch"])) for batch in loader)
    assert len(loader) == 50 + 180 + 300
    expected = {("a/b/x", 2, tuple): 530 / 16, ("a/b/y", 5, tuple): 530 * 3 / 16, ("c", 10, torch.Tensor): 530 * 0.75}
    assert counts == pytest.approx(expected, abs=1)
    scored = Counter(flat([b["task"]] * len(b["batch"]) for b in PartitionedLoader(source, batch_size=10, mode="eval")))
    assert scored == {"a/b/x": 100, "a/b/y": 900, "c": 3000}


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(nested, id="nested"),
        *(pytest.param(lambda outer=outer: pair(outer, "balanced"), id=outer) for outer in BATCHERS),
    ],
)
@pytest.mark.slow
def test_a_resume_on_another_count_has_the_same_bits(source):
    def make():
        data = sized(PartitionedDataModule, source(), global_batch_size=12, virtual_devices=3, seed=1)
        return Learner(), data, {"max_epochs": 2, "callbacks": [PartitionAudit()]}

    assert_exact_resumes(make, saved_on=2, resumed_on=3, every=4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Weighted(Uniform(range(2)), [1, 1]), "got the source Uniform"),
        (lambda: Stream(Uniform(range(2))), "A Uniform is not a stream"),
        (lambda: Bucketed(pair("packed", "custom"), LENGTHS, max_tokens=99), "got the source Packed"),
        (lambda: Grouped(Scattered(list), [1]), "got the source Scattered"),
        (lambda: Packed(nested(), 8), "put a Packed in each task"),
        (lambda: Bucketed(Weighted(range(3), [1] * 3, num_samples=2), [1, 1], max_tokens=9), "but need 3"),
        (lambda: Bucketed(Weighted(range(2), [1, 1], num_samples=10**12), [1, 1], max_tokens=9), "at most 1,000,000"),
        (lambda: Bucketed(Weighted(range(2), [0, 1]), [1, 10], max_tokens=9, on_oversize="skip"), "is over max_tok"),
        (lambda: MultiTask({"a": MultiTask({"b": [1]}), "a/b": [1]}), "the same path"),
        (lambda: MultiTask({"a": nested()}, max_repeats=2), "max_repeats cannot hold"),
        (lambda: MultiTask({"a": nested("sample")}), "Give that to the outermost"),
        (lambda: PartitionedLoader(MultiTask({"a": nested()}), batch_size=2), "'a' is a stream of unknown size"),
        (lambda: Task(torch.utils.data.DataLoader(range(4), worker_init_fn=print)), "Give it to the DataModule"),
        (lambda: Packed(range(2), 4096, lengths=[10**12] * 2), "the limit is 100,000,000"),
        (lambda: Stream.from_shards(range(10**10), range), "the limit is 10,000,000"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
