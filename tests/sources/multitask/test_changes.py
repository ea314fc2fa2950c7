"""Mixtures across restarts, and what they refuse."""

import itertools
from collections import Counter

import pytest
from torch.utils.data import DataLoader

from lightning_distpart import MultiTask, PartitionedDataModule, PartitionedLoader, Stream, StreamError
from tests.released.cases import as_version_1
from tests.streams import numbered_shards
from tests.toys import Recorder, fit, flat, make_trainer


def tasks_in(batches):
    return Counter(flat(batch["task"] if isinstance(batch["task"], list) else [batch["task"]] for batch in batches))


@pytest.mark.parametrize("mix", ["step", "sample"])
@pytest.mark.parametrize("old_format", [False, True])
def test_changed_weights_apply_from_the_resumed_step(mix, old_format, caplog):
    def make(weights):
        tasks = {"a": range(10**4), "b": Stream(range(10**4, 10**5)), "c": range(10**5, 10**6)}
        return PartitionedLoader(MultiTask(tasks, weights=weights, steps_per_epoch=100, mix=mix), batch_size=2)

    first, second, third = make([6, 1, 1]), make([0, 3, 1]), make([0, 3, 1])
    before = list(itertools.islice(first, 20))
    second.load_state_dict(as_version_1(first.state_dict()) if old_format else first.state_dict())
    batches = iter(second)
    after = list(itertools.islice(batches, 40))
    third.load_state_dict(second.state_dict())
    rest = list(batches)
    turns = 1 if mix == "step" else 2
    assert tasks_in(after + rest) == {"b": 60 * turns, "c": 20 * turns}
    assert [batch["batch"].tolist() for batch in third] == [batch["batch"].tolist() for batch in rest]
    ids = flat(batch["batch"].tolist() for batch in before + after + rest)
    assert len(set(ids)) == 200
    (line,) = [line for line in caplog.messages if "shares have changed" in line]
    assert "from step 20 of epoch 0" in line and "{'a': 0.0, 'b': 0.75, 'c': 0.25}" in line


class OnTasks(Recorder):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["batch"], batch_idx)


@pytest.mark.parametrize("late", [lambda: range(100, 140), lambda: numbered_shards([9] * 4, shuffle_buffer=8)])
def test_a_task_that_starts_in_a_later_epoch_is_the_same_after_a_resume_or_a_reload(late):
    class Remade(PartitionedDataModule):
        def train_dataloader(self):
            tasks = {"early": range(40), "late": late()}
            self.train = MultiTask(tasks, weights=lambda epoch: [1, int(epoch >= 1)], steps_per_epoch=4)
            return super().train_dataloader()

    unbroken = fit(Remade(batch_size=2), OnTasks(), max_epochs=3).trained
    assert fit(Remade(batch_size=2), OnTasks(), max_epochs=3, reload_dataloaders_every_n_epochs=1).trained == unbroken
    (trainer := make_trainer()).fit(OnTasks(), Remade(batch_size=2))
    trainer.save_checkpoint("first.ckpt")
    assert fit(Remade(batch_size=2), OnTasks(), "first.ckpt", max_epochs=3).trained == unbroken[4:]


@pytest.mark.parametrize(
    ("size", "drop_last", "sizes"), [(100, True, [32] * 3), (100, False, [32] * 3 + [4]), (9, True, [9])]
)
def test_a_dataloaders_batch_holds_no_row_twice(size, drop_last, sizes):
    def make():
        task = DataLoader(range(size), 32, shuffle=True, drop_last=drop_last)
        return PartitionedLoader(MultiTask({"a": task}, steps_per_epoch=96))

    batches = [batch["batch"].tolist() for batch in make()]
    assert list(map(len, batches)) == sizes * (96 // len(sizes))
    passes = [flat(batches[start : start + len(sizes)]) for start in range(0, 96, len(sizes))]
    assert all(len(set(rows)) == sum(sizes) for rows in passes) and set(flat(passes)) == set(range(size))
    stopped, resumed = make(), make()
    list(itertools.islice(stopped, 5))
    resumed.load_state_dict(stopped.state_dict())
    assert [batch["batch"].tolist() for batch in resumed] == batches[5:]


@pytest.mark.parametrize("mix", ["step", "sample"])
def test_wrong_sizes_and_a_dataset_that_has_grown_are_refused(mix):
    for sizes, word in (([8, 9], "fewer"), ([8, 7], "more")):
        mixture = MultiTask({"a": numbered_shards([8, 8], sizes=sizes)}, steps_per_epoch=20, mix=mix)
        with pytest.raises(StreamError, match=f"shard 1, but it holds {word}"):
            list(PartitionedLoader(mixture, batch_size=2))
    loader = PartitionedLoader(MultiTask({"a": (rows := list(range(8)))}, mix=mix), batch_size=2)
    list(loader)
    rows.append(8)
    with pytest.raises(ValueError, match=r"had 8 samples.*has 9 now"):
        list(loader)
