import json
import pickle
from collections import Counter

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_distpart import (
    Bucketed,
    Grouped,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionedSampler,
    PartitionWarning,
    ResumeError,
    Stream,
    Task,
    Uniform,
    Weighted,
    gather_predictions,
    preview,
    testing,
)
from tests.audit.projects import verdicts
from tests.ranks import run_ranks
from tests.streams import epoch_of, ranks_of
from tests.toys import Noisy, Recorder, fit, flat, ids_of, joined, make_trainer


def keys_with(counts):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))


FEW = keys_with([31, 20, 13, 12])
MANY = keys_with([30, 9, 8, 7, 6, 6, 5, 4, 4, 4, 3, 3, 2])
KINDS = pytest.mark.parametrize(("keys", "per_group"), [(FEW, None), (MANY, 2), (MANY, 1)], ids=["one", "two", "each"])


def grouped(keys=FEW, per_group=None):
    return Grouped(Noisy(len(keys)), keys, per_group=per_group)


def has_shape(batch, keys, per_group):
    groups = keys[batch].reshape(-1, per_group or len(batch))
    return (groups == groups[:, :1]).all() and len(set(groups[:, 0])) == len(groups)


def moved(ranks, to):
    for loader in to:
        loader.load_state_dict(json.loads(json.dumps(ranks[0].state_dict())))
    return to


@KINDS
@pytest.mark.parametrize("world_size", [2, 3, 6])
@pytest.mark.sweep(every=2)
def test_the_shape_holds_on_each_rank_and_global_batches_do_not_depend_on_the_ranks(keys, per_group, world_size):
    alone, ranks = (ranks_of(lambda: grouped(keys, per_group), n, global_batch_size=12) for n in (1, world_size))
    left_out = []
    for _ in range(3):
        shards = [[ids_of(batch) for batch in loader] for loader in ranks]
        batches = joined(shards)
        assert batches == epoch_of(alone) and len(batches) == len(ranks[-1])
        assert all(has_shape(batch, keys, per_group) for batch in batches + flat(shards))
        left_out.append(frozenset(range(len(keys))) - set(flat(batches)))
        assert len(left_out[-1]) == len(keys) - 12 * len(batches) == ranks[0].sampler.ledger.dropped
    assert len(set(left_out)) == 3


@KINDS
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.sweep(every=3)
def test_preview_tells_what_the_ranks_get(keys, per_group, drop_last):
    for world_size in (2, 3, 6):
        options = {"global_batch_size": 12, "drop_last": drop_last}
        ranks = ranks_of(lambda: grouped(keys, per_group), world_size, **options)
        plan = preview(grouped(keys, per_group), world_size=world_size, **options)
        shards, epoch = [[ids_of(batch) for batch in loader] for loader in ranks], plan.epochs[0]
        assert shards == [[plan.samples(step, rank) for step in range(epoch.steps)] for rank in range(world_size)]
        drawn = flat(flat(shards))
        assert (epoch.dropped, epoch.repeated) == (len(keys) - len(set(drawn)), len(drawn) - len(set(drawn)))
        assert epoch.shares == {key: Counter(keys[drawn])[key] / len(drawn) for key in set(keys)}


@KINDS
@pytest.mark.sweep(every=3)
def test_conformance(keys, per_group):
    testing.assert_source_conforms(lambda: grouped(keys, per_group))


@pytest.mark.slow
def test_conformance_as_a_task():
    tasks = {"one": Task(grouped(), global_batch_size=12), "two": grouped(MANY[:50], 1), "plain": Noisy(12)}
    testing.assert_source_conforms(lambda: MultiTask(tasks, steps_per_epoch=6), global_batch_size=6)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.integers(2, 20), min_size=6, max_size=9), st.sampled_from([None, 1, 2]), st.integers(1, 3))
def test_without_drop_last_the_ledger_is_true(counts, per_group, world_size):
    keys = keys_with(counts)
    options = {"global_batch_size": 6 * (per_group or 1), "drop_last": False}
    alone, ranks = (ranks_of(lambda: grouped(keys, per_group), n, **options) for n in (1, world_size))
    shards = [[ids_of(batch) for batch in loader] for loader in ranks]
    batches, ledger = joined(shards), ranks[0].sampler.ledger
    assert len(batches) == len(ranks[0]) and all(has_shape(batch, keys, per_group) for batch in batches + flat(shards))
    drawn = flat(batches)
    assert (ledger.dropped, ledger.repeated) == (len(keys) - len(set(drawn)), len(drawn) - len(set(drawn)))
    if per_group is None:
        assert (ledger.dropped, ledger.repeated) == (0, sum(max(world_size - count, 0) for count in counts))
        assert [list(dict.fromkeys(batch)) for batch in batches] == epoch_of(alone)
    else:
        assert not ledger.repeated and batches == [b for b in epoch_of(alone) if len(b) >= per_group * world_size]


@pytest.mark.parametrize(("per_group", "remedy"), [(None, {"drop_last": False}), (64, None)])
def test_keys_that_would_never_be_trained_on_are_refused_with_remedies_that_work(per_group, remedy):
    keys = keys_with([400, 200, *[40] * 10])
    with pytest.raises(ValueError, match="never train on 400 samples, because 10 keys, such as 2, have fewer than 64"):
        list(PartitionedLoader(grouped(keys, per_group), batch_size=64))
    if remedy:
        assert sorted(flat(epoch_of([PartitionedLoader(grouped(keys), batch_size=64, **remedy)]))) == list(range(1000))
    drawn = PartitionedLoader(Grouped(Weighted(range(1000), [1] * 1000), keys, per_group=per_group), batch_size=64)
    assert len({index for _ in range(30) for index in flat(epoch_of([drawn]))}) == 1000


def test_a_run_that_was_begun_with_such_keys_goes_on():
    loader = PartitionedLoader(grouped(keys_with([31, 25, 6])), batch_size=12)
    loader.load_state_dict(loader.state_dict() | {"epoch": 1})
    with pytest.warns(PartitionWarning, match="never train on 6 samples"):
        assert len(list(loader)) == 4


def test_losses_are_explained(caplog):
    list(PartitionedLoader(grouped(), batch_size=12))
    assert "leaves out 16 of its 76 samples in an epoch" in caplog.text
    list(PartitionedLoader(grouped(keys_with([31, 25, 13, 6, 1])), batch_size=2, rank=0, world_size=3, drop_last=False))
    assert "repeats 2 of its 76 samples" in caplog.text


@KINDS
@pytest.mark.parametrize("drop_last", [True, False])
@pytest.mark.sweep(every=3)
def test_a_resume_with_other_global_batches_repeats_nothing_and_is_itself_resumed_exactly(keys, per_group, drop_last):
    def make(world_size, size):
        return ranks_of(lambda: grouped(keys, per_group), world_size, global_batch_size=size, drop_last=drop_last)

    first = make(1, 12)
    batches = epoch_of(first, 2)
    second = moved(first, make(1, 4))
    batches += epoch_of(second, 3)
    expected, third = epoch_of(moved(second, make(1, 6))), moved(second, make(1, 6))
    batches += epoch_of(third, 1)
    fourth = moved(third, make(3 if drop_last else 1, 6))
    batches += epoch_of(fourth)
    assert batches[5:] == expected and len(expected) > 2 and all(has_shape(b, keys, per_group) for b in batches)
    assert len(set(flat(batches))) == len(flat(batches)) == len(keys) - fourth[0].sampler.ledger.dropped
    groups_left = np.bincount(np.delete(keys, flat(batches))) // (per_group or 6)
    assert np.count_nonzero(groups_left) < (6 // per_group if per_group else 1)
    fresh = make(1, 6)
    fresh[0].set_epoch(1)
    assert epoch_of(fourth) == epoch_of(fresh)


def test_a_resume_that_leaves_no_batch_reports_the_rest():
    stopped, resumed = (ranks_of(lambda: grouped(np.zeros(10, int)), 1, batch_size=size) for size in (2, 8))
    epoch_of(stopped, 3)
    assert epoch_of(moved(stopped, resumed)) == [] and resumed[0].sampler.ledger.dropped == 4
    assert len(epoch_of(resumed)) == 1


def test_other_keys_or_a_damaged_place_are_refused():
    (stopped,) = ranks = ranks_of(grouped, 1, batch_size=4)
    epoch_of(ranks, 2)
    state = stopped.state_dict()
    for other, change in ((grouped(FEW[::-1]), "keys was"), (grouped(FEW, 2), "per_group was 'None' and is now 2")):
        with pytest.raises(ResumeError, match=change):
            PartitionedLoader(other, batch_size=4).load_state_dict(state)
        lenient = PartitionedLoader(other, batch_size=4, on_data_change="warn")
        with pytest.warns(PartitionWarning, match="starts again"):
            lenient.load_state_dict(state)
        assert len(list(lenient)) == len(lenient)
    for name, value in (("steps", 99), ("global_batch_size", 0), ("drop_last", None)):
        location = {"pass": 0, "parts": [{**state["location"]["parts"][0], name: value}]}
        with pytest.raises(ResumeError, match="damaged"):
            stopped.load_state_dict({**state, "location": location})


def test_a_task_goes_through_whole_passes_even_when_its_batch_size_changes(caplog):
    def make(size):
        mixture = MultiTask({"grouped": grouped(), "plain": Noisy(30)}, steps_per_epoch=7)
        return PartitionedLoader(mixture, batch_size=size, drop_last=False)

    stopped = make(12)
    steps = list(stopped)
    (resumed,) = moved([stopped], [make(5)])
    steps += flat(list(resumed) for _ in range(7))
    batches = [ids_of(step["batch"]) for step in steps if step["task"] == "grouped"]
    drawn, size = flat(batches), len(FEW)
    assert sorted(drawn[:size]) == sorted(drawn[size : 2 * size]) == list(range(size))
    assert all(has_shape(batch, FEW, None) for batch in batches)
    list(PartitionedLoader(MultiTask({"pairs": grouped(MANY, 2)}), batch_size=12))
    assert "samples in a pass of the task 'pairs'" in caplog.text


@pytest.mark.parametrize("per_group", [None, 2])
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_task_that_is_resized_at_the_end_of_a_pass_begins_the_next(per_group, drop_last):
    def make(size):
        mixture = MultiTask({"only": grouped(keys_with([4, 4]), per_group)})
        return PartitionedLoader(mixture, batch_size=size, drop_last=drop_last)

    list(stopped := make(4))
    (resumed,) = moved([stopped], [make(2)])
    assert sorted(flat(ids_of(step["batch"]) for step in resumed)) == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("drop_last", [True, False])
def test_a_mixture_is_previewed_truly_and_a_tasks_loader_keeps_its_ending(drop_last):
    def make():
        whole = PartitionedLoader(grouped(), global_batch_size=24, drop_last=False)
        return MultiTask({"whole": whole, "pairs": grouped(MANY, 2)}, steps_per_epoch=24)

    options = {"global_batch_size": 12, "drop_last": drop_last}
    plan = preview(make(), world_size=3, **options)
    shards = [[[(b["task"], i) for i in ids_of(b["batch"])] for b in loader] for loader in ranks_of(make, 3, **options)]
    assert shards == [[plan.samples(step, rank) for step in range(24)] for rank in range(3)]
    assert {index for task, index in flat(flat(shards)) if task == "whole"} == set(range(len(FEW)))


@KINDS
def test_virtual_devices_get_the_batches_and_draws_of_real_ones(keys, per_group):
    def draws(world_size, **options):
        ranks = ranks_of(lambda: grouped(keys, per_group), world_size, batch_size=2, drop_last=False, **options)
        return joined([[[batch.tolist()] for batch in loader] for loader in ranks]), ranks[0].sampler.ledger

    real, ledger = draws(4)
    for world_size in (1, 2):
        virtual, its_ledger = draws(world_size, virtual_devices=4)
        assert flat(virtual) == flat(real) and its_ledger == ledger


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.integers(1, 12), min_size=4, max_size=7), st.integers(1, 4), st.integers(1, 5), st.integers(0, 3))
def test_evaluation_gives_each_sample_once_even_across_layouts(counts, world_size, batch_size, stop):
    keys = keys_with(counts)
    ranks = ranks_of(lambda: grouped(keys), world_size, mode="eval", batch_size=batch_size)
    shards = [[ids_of(batch) for batch in loader] for loader in ranks]
    assert sorted(flat(flat(shards))) == list(range(len(keys))) and list(map(len, shards)) == list(map(len, ranks))
    assert all(has_shape(batch, keys, None) and len(batch) <= batch_size for batch in flat(shards))
    assert (len(set(map(len, shards))) > 1) == bool(ranks[0].sampler.why_uneven())
    if 0 < stop < len(shards[-1]):
        before = epoch_of(ranks, stop)
        others = moved(ranks, ranks_of(lambda: grouped(keys), 3, mode="eval", batch_size=2))
        assert sorted(flat(before + [ids_of(b) for loader in others for b in loader])) == list(range(len(keys)))


SIZES = [(64, 48), (9, 100), (64, 48), (64, 5)]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ([7, -1, 7, 3], [-1, 3, 7]),
        (["fr", "de", "fr", "en"], ["de", "en", "fr"]),
        (torch.tensor([1.5, 0.5, 1.5, 1.0]).repeat(2), [0.5, 1.0, 1.5]),
        (list(torch.tensor([7, 1, 7, 3])), [1, 3, 7]),
        (np.array([[7], [1], [7], [3]]), [1, 3, 7]),
        (SIZES, sorted(set(SIZES))),
        (np.array(SIZES), sorted(set(SIZES))),
        (torch.tensor(SIZES), sorted(set(SIZES))),
        (list(torch.tensor(SIZES)), sorted(set(SIZES))),
        ([tuple(row) for row in torch.tensor(SIZES)], sorted(set(SIZES))),
        (np.fromiter(map(torch.Size, SIZES), object), sorted(set(SIZES))),
        ([("en", 10), ("de",), ("en", 10), ("en", 9)], [("de",), ("en", 9), ("en", 10)]),
    ],
)
def test_forms_of_keys(keys, names):
    found, codes = Grouped(range(len(keys)), keys)._classes()
    assert found == names and codes[:4].tolist() == [2, 0, 2, 1]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Grouped(range(3), [1, 2]), "Got 2 keys, but need 3"),
        (lambda: Grouped(range(3), SIZES), "Got 4 keys, but need 3"),
        (lambda: Grouped(range(2), ["a", None]), r"keys\[1\] is missing"),
        (lambda: Grouped(range(2), [(1, 2), None]), r"keys\[1\] is missing or has a missing part"),
        (lambda: Grouped(range(2), [(1, 2), (1, float("nan"))]), r"keys\[1\] is missing or has a missing part"),
        (lambda: Grouped(range(2), ["a", 1]), r"\['int', 'str'\] cannot be sorted"),
        (lambda: Grouped(range(2), [(1, 2), ("a", 2)]), "cannot be sorted"),
        (lambda: Grouped(range(3), [1.31, 1.32, 0.7]), "keys look like measurements.*Bin them"),
        (lambda: Grouped(range(2), len), "keys must be a list"),
        (lambda: grouped(FEW, 0), "per_group"),
        (lambda: ranks_of(lambda: grouped(FEW, 32), 1, batch_size=32), "0 keys have samples.*smaller per_group"),
        (lambda: ranks_of(lambda: grouped(FEW, 7), 5, batch_size=7), "4 keys have samples.*fewer devices"),
        (lambda: ranks_of(lambda: grouped([0, 1]), 3, batch_size=2, mode="eval"), "Cannot evaluate 2 samples on 3"),
        (lambda: PartitionedLoader(grouped()), "No batch size"),
        (lambda: PartitionedLoader(grouped(MANY, 2), mode="eval", batch_size=4), "exact evaluation. Pass the dataset"),
        (lambda: MultiTask({"a": grouped()}, mix="sample"), "is Grouped, which cannot share a batch. Use mix='step'"),
        (lambda: PartitionedSampler(grouped()), "not the source Grouped. Give the source to a PartitionedLoader"),
        (lambda: Uniform(grouped()), "got the source Grouped"),
        (lambda: Bucketed(grouped(), FEW, max_tokens=9), "got the source Grouped"),
        (lambda: Stream(grouped()), "A Grouped is not a stream"),
        (lambda: Grouped(Stream(range(2)), [0, 1]), "got the source Stream"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


@pytest.mark.parametrize(
    ("per_group", "batch_size", "remedy", "sizes"),
    [
        (None, 16, "a global batch of at most 4", [2]),
        *((4, size, "a multiple of per_group=4, and at most 20", [4, 8, 20]) for size in (3, 6, 24, 99)),
    ],
)
def test_impossible_settings_name_sizes_that_work(per_group, batch_size, remedy, sizes):
    keys = MANY[MANY < 10]
    with pytest.raises(ValueError, match=remedy):
        ranks_of(lambda: grouped(keys, per_group), 2, batch_size=batch_size)
    assert all(epoch_of(ranks_of(lambda: grouped(keys, per_group), 2, batch_size=size)) for size in sizes)


def test_pinned_order_and_state():
    loader = PartitionedLoader(Grouped(range(12), list("abcabcaabbdd"), per_group=2), batch_size=4, seed=3)
    assert epoch_of([loader], 2) == [[7, 6, 4, 8], [3, 0, 11, 10]]
    assert loader.state_dict()["location"] == {
        "pass": 0,
        "parts": [{"global_batch_size": 4, "drop_last": 1, "steps": 2}],
    }
    assert repr(pickle.loads(pickle.dumps(loader.source))) == "Grouped(<range of 12>, keys=4, per_group=2)"


class SavesEachStep(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt")


def module(keys, per_group, **options):
    return PartitionedDataModule(grouped(keys, per_group), seed=1, **{"global_batch_size": 12} | options)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_in_a_trainer_with_the_audit_and_a_resume_on_other_devices():
    cases = {"one": (FEW, None), "two": (MANY, 2)}

    def job(rank):
        results = {}
        for name, case in cases.items():
            audit, saves = PartitionAudit(), L.pytorch.callbacks.ModelCheckpoint(".", name, every_n_train_steps=3)
            data = module(*case, val=grouped())
            model = fit(data, max_steps=5, callbacks=[audit, saves], enable_checkpointing=True, val_check_interval=4)
            assert not audit.report.findings
            results[name] = model.trained, model.evaluated, model.weights
        trainer = make_trainer()
        predictions = trainer.predict(Recorder(), PartitionedDataModule(predict=grouped(), batch_size=5))
        return results, gather_predictions(trainer, predictions)

    ranks = run_ranks(2, job)
    assert ranks[0][1] == list(range(len(FEW)))
    for name, case in cases.items():
        trained, evaluated = (joined([results[name][field] for results, _ in ranks]) for field in (0, 1))
        assert sorted(flat(evaluated)) == list(range(len(FEW)))
        resumed = fit(module(*case), ckpt_path=f"{name}.ckpt", max_steps=5)
        assert resumed.trained == trained[3:] and resumed.weights == pytest.approx(ranks[0][0][name][2])
        smaller = fit(module(*case, global_batch_size=4), ckpt_path=f"{name}.ckpt")
        drawn = flat(trained[:3] + smaller.trained)
        groups_left = np.bincount(np.delete(case[0], drawn)) // (case[1] or 4)
        assert len(set(drawn)) == len(drawn) and np.count_nonzero(groups_left) < (case[1] or 1)


@pytest.mark.slow
def test_the_audit_passes_every_ending_and_counts_what_is_left_out():
    small_keys = keys_with([40] + [1] * 9)
    cases = [(FEW, None, {}), (MANY, 1, {}), (MANY, 2, {"drop_last": False, "num_workers": 1})]
    cases += [(small_keys, None, {"drop_last": False}), (small_keys, None, {"drop_last": False, "virtual_devices": 4})]
    cases += [(MANY, 1, {"virtual_devices": 6})]

    def job(rank):
        results = []
        for keys, per_group, options in cases:
            audit = PartitionAudit()
            model = fit(module(keys, per_group, **options), max_epochs=2, callbacks=[audit])
            results.append((model.trained[len(model.trained) // 2 :], audit.report))
        mixture = MultiTask({"one": grouped(), "two": grouped(MANY, 2)})
        audit, val = PartitionAudit(), MultiTask({"one": grouped(), "plain": Noisy(9)})
        fit(PartitionedDataModule(mixture, val, global_batch_size=12), OfTasks(), max_epochs=2, callbacks=[audit])
        return results, audit.report

    ranks = run_ranks(2, job)
    assert not ranks[0][1].findings and {entry.loader for entry in ranks[0][1].passes} >= {"train", "val"}
    for number, (keys, _, _) in enumerate(cases):
        report, seen = ranks[0][0][number][1], {index for results, _ in ranks for index in flat(results[number][0])}
        assert not report.findings and report.passes[-1].ranks[0].dropped == len(keys) - len(seen), number
        assert {verdicts(report)[check] for check in ("coverage", "overlap", "reshuffle")} == {"passed"}, number


@pytest.mark.slow
def test_predictions_are_in_order_with_uneven_steps_idle_ranks_and_tasks():
    sources = [grouped([3, 2, 1, 0]), grouped([1, 0]), MultiTask({"a": grouped([3, 2, 1, 0]), "b": grouped()})]

    def job(rank):
        results = []
        for source in sources:
            trainer, model = make_trainer(), OfTasks() if isinstance(source, MultiTask) else Recorder()
            outputs = trainer.predict(model, PartitionedDataModule(predict=source, batch_size=4))
            results.append(gather_predictions(trainer, outputs))
        return results

    assert run_ranks(3, job)[0] == [[0, 1, 2, 3], [0, 1], {"a": [0, 1, 2, 3], "b": list(range(len(FEW)))}]


class OfTasks(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["batch"], batch_idx)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch["batch"], batch_idx)

    def predict_step(self, batch, batch_idx):
        return ids_of(batch["batch"])


@pytest.mark.slow
@KINDS
def test_a_trainer_resumes_exactly_from_every_step_with_virtual_devices(keys, per_group):
    options = {"virtual_devices": 2, "drop_last": False}

    def job(rank):
        model = fit(module(keys, per_group, **options), max_epochs=2, callbacks=[SavesEachStep()])
        return model.trained, model.weights

    ranks = run_ranks(2, job)
    batches = flat(zip(*(trained for trained, _ in reversed(ranks)), strict=True))
    for step in range(1, len(batches) // 2):
        resumed = fit(module(keys, per_group, **options), ckpt_path=f"{step}.ckpt", max_epochs=2)
        assert resumed.trained == batches[2 * step :] and resumed.weights == ranks[0][1], step


@pytest.mark.slow
@pytest.mark.parametrize("per_group", [None, 1, 4])
def test_a_million_samples(per_group):
    keys = (np.random.default_rng(0).random(10**6) ** 3 * (10**4 if per_group else 500)).astype(int)
    loader = PartitionedLoader(Grouped(range(10**6), keys, per_group=per_group), batch_size=256, collate_fn=list)
    batches = list(loader)
    assert len(set(flat(batches))) == 256 * len(loader) == 10**6 - loader.sampler.ledger.dropped
    assert all(has_shape(batch, keys, per_group) for batch in batches)
