"""Shares that change at given steps, and an epoch that never ends."""

import itertools
from collections import Counter

import pytest

from lightning_distpart import (
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    ResumeError,
    Stream,
    preview,
    testing,
)
from tests.audit.projects import AnyBatch
from tests.resumes import Learner, assert_exact_resumes
from tests.streams import noisy
from tests.toys import Noisy, fit, flat

MIXES = pytest.mark.parametrize("mix", ["step", "sample"])
STAGES = {0: {"a": 1}, 5: {"a": 1, "b": 1}, 13: {"c": 1}}


def staged(schedule=STAGES, names="abc", **options):
    tasks = {
        "a": Noisy(21),
        "b": Stream(range(17), transform=noisy, shuffle_buffer=3),
        "c": Stream.from_shards([9, 8, 7], range, transform=noisy),
    }
    return MultiTask({name: tasks[name] for name in names}, schedule=schedule, **options)


def tasks_of(batches):
    return [batch["task"] if isinstance(batch["task"], list) else [batch["task"]] * 2 for batch in batches]


@MIXES
@pytest.mark.parametrize(("steps_per_epoch", "limit"), [(None, 1.0), (4, 1.0), (100, 1.0), (10, 3)])
@pytest.mark.sweep(every=3)
def test_the_shares_change_at_those_steps_of_the_run(mix, steps_per_epoch, limit):
    data = PartitionedDataModule(staged(mix=mix, steps_per_epoch=steps_per_epoch), batch_size=2)
    model = fit(data, AnyBatch(), max_steps=20, limit_train_batches=limit, callbacks=[PartitionAudit()])
    tasks = tasks_of(model.batches)
    assert Counter(flat(tasks[:5])) == {"a": 10} and Counter(flat(tasks[13:])) == {"c": 14}
    assert Counter(flat(tasks[5:13])) == pytest.approx({"a": 8, "b": 8}, abs=2)
    of_a = [
        row[0].item()
        for batch, own in zip(model.batches, tasks, strict=True)
        for row, task in zip(batch["batch"], own, strict=True)
        if task == "a"
    ]
    assert len(set(of_a)) == len(of_a)


@MIXES
@pytest.mark.slow
def test_conformance(mix):
    stages = {0: [1, 0], 7: [1, 2], 9: [0, 1], 15: [3, 1]}
    testing.assert_source_conforms(lambda: staged(stages, "ab", mix=mix, steps_per_epoch=6), world_sizes=[2])


@MIXES
@pytest.mark.slow
def test_a_resume_on_another_count_has_the_same_bits(mix):
    def make():
        data = PartitionedDataModule(staged(mix=mix, steps_per_epoch=9), global_batch_size=6, virtual_devices=3, seed=0)
        return Learner(), data, {"max_steps": 16}

    assert_exact_resumes(make, saved_on=2, resumed_on=3, every=2)


@MIXES
@pytest.mark.parametrize(
    "earlier",
    [({0: {"a": 1}, 5: {"a": 1, "b": 1}}, "ab"), ({0: {"a": 1}, 5: {"a": 1, "b": 1}, 11: {"b": 1, "c": 9}}, "abc")],
    ids=["added", "changed"],
)
def test_a_stage_that_lies_ahead_may_be_added_or_changed_at_a_resume(mix, earlier, recwarn):
    stopped = PartitionedLoader(staged(*earlier, mix=mix), batch_size=2)
    list(itertools.islice(stopped, 8))
    resumed, unbroken = (PartitionedLoader(staged(mix=mix), batch_size=2) for _ in range(2))
    resumed.load_state_dict(stopped.state_dict())
    assert str(list(itertools.islice(resumed, 12))) == str(list(itertools.islice(unbroken, 8, 20))) and not recwarn


@MIXES
@pytest.mark.parametrize("new", [Noisy(40), Stream(range(40), transform=noisy)], ids=["sized", "unsized"])
@pytest.mark.parametrize(
    ("rule", "limit"), [({"schedule": {0: [1]}}, 1.0), ({"weights": [1]}, 4)], ids=["whole", "cut"]
)
@pytest.mark.sweep(every=3)
def test_a_new_stage_begins_at_its_step_whatever_the_epochs_were(mix, new, rule, limit):
    first = PartitionedDataModule(MultiTask({"old": Noisy(40)}, mix=mix, **rule), batch_size=2, seed=0)
    fit(first, AnyBatch(), max_steps=10, limit_train_batches=limit).trainer.save_checkpoint("ten.ckpt")
    source = MultiTask({"old": Noisy(40), "new": new}, mix=mix, schedule={0: {"old": 1}, 14: {"new": 1}})
    data = PartitionedDataModule(source, batch_size=2, seed=0)
    batches = fit(data, AnyBatch(), "ten.ckpt", max_steps=18, limit_train_batches=limit).batches
    assert flat(tasks_of(batches)) == ["old"] * 8 + ["new"] * 8


def test_a_task_of_a_stage_that_has_begun_is_still_data():
    stopped = PartitionedLoader(staged({0: {"a": 1}}, "a", steps_per_epoch=9), batch_size=2)
    list(itertools.islice(stopped, 7))
    with pytest.raises(ResumeError, match="tasks was 'a' and is now 'a, b, c'"):
        PartitionedLoader(staged(steps_per_epoch=9), batch_size=2).load_state_dict(stopped.state_dict())


def test_an_inner_mixture_has_stages_too():
    source = MultiTask({"in": staged(), "out": Noisy(5)}, weights=[1, 0], steps_per_epoch=20)
    assert [batch["task"] for batch in PartitionedLoader(source, batch_size=2)][13:] == ["in/c"] * 7


def test_an_endless_epoch_has_no_length_and_needs_another_end():
    with pytest.raises(TypeError, match="no length"):
        len(PartitionedLoader(staged(), batch_size=2))
    with pytest.raises(ValueError, match="Give the Trainer max_steps"):
        fit(PartitionedDataModule(staged(), batch_size=2), AnyBatch())
    plan = preview(staged(), world_size=2, batch_size=250)
    assert plan.epochs[0].steps == 20 and {task for task, _ in plan.samples(13)} == {"c"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": {5: [1, 1, 1]}}, "one for step 0"),
        ({"schedule": {0: {"d": 1}}}, r"schedule\[0\]'s weights .*lack or add \['d'\]"),
        ({"schedule": {0: [1, 1, 1], 0.5: [1, 1, 1]}}, "must be an int"),
        ({"weights": [1, 1, 1]}, "Got weights and schedule"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        staged(**options)
