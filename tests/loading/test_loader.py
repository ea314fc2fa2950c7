import itertools

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

from lightning_distpart import Balanced, PartitionedLoader, PartitionWarning, ResumeError, Stream, Uniform, Weighted
from tests.ranks import run_ranks
from tests.toys import Noisy, Recorder, fit, flat, ids_of, joined, make_trainer


def batches(loader, count=None):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


def small_loader(source=range(24), **options):
    return PartitionedLoader(source, **{"batch_size": 4} | options)


def test_a_finished_pass_advances_the_epoch_and_a_peek_does_not():
    loader, chosen = small_loader(), small_loader()
    peeked = batches(loader, 1)
    first, second = batches(loader, 6), batches(loader)
    chosen.set_epoch(1)
    assert first[:1] == peeked and first != second == batches(chosen)
    loader.set_epoch(0)
    assert batches(loader) == first


def test_evaluation_is_in_dataset_order_and_resumes():
    loader, resumed = small_loader(range(10), mode="eval"), small_loader(range(10), mode="eval")
    assert batches(loader) == batches(loader) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    batches(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert batches(resumed) == [[8, 9]] and len(batches(resumed)) == 3


@pytest.mark.parametrize(
    ("options", "line"),
    [({"drop_last": True}, "leaves out the last 1 of"), ({"drop_last": False}, "repeats 2 of its 25")],
)
def test_a_dropped_or_repeated_tail_is_logged_once(caplog, options, line):
    for rank in range(3):
        loader = small_loader(range(25), rank=rank, world_size=3, **options)
        batches(loader), batches(loader)
    assert len(caplog.messages) == 1 and line in caplog.messages[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"global_batch_size": 8}, ValueError, "both batch_size=4 and global_batch_size=8"),
        ({"batch_size": None}, ValueError, "No batch size"),
        ({"batch_size": 0}, ValueError, "at least 1"),
        ({"batch_size": None, "global_batch_size": 10, "rank": 0, "world_size": 4}, ValueError, "Use 8 or 12"),
        ({"batch_size": 25}, ValueError, "24 samples is smaller than one global batch of 25.*drop_last=False"),
        ({"mode": "test"}, ValueError, "'train', 'eval'"),
        ({"seed_samples": "yes"}, ValueError, "'auto', True, False"),
        ({"seed": None}, TypeError, "seed must be an int"),
        ({"shuffle": False}, TypeError, r"Uniform\(dataset, shuffle=False\)"),
        ({"source": Weighted(range(2), [1, 2]), "mode": "eval"}, ValueError, "Weighted draws at random"),
        ({"source": Balanced(range(2), [1, 2]), "mode": "eval"}, ValueError, "Balanced draws at random"),
        ({"source": Uniform(range(9), num_samples=4), "mode": "eval"}, ValueError, "does not cover"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        small_loader(**options)


def test_a_dataset_that_changes_size_is_refused():
    samples = list(range(8))
    loader = small_loader(samples)
    samples.append(8)
    with pytest.raises(ValueError, match=r"had 8 samples.*has 9 now"):
        batches(loader)


class Stops(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        raise StopIteration


def test_stop_iteration_in_a_dataset_does_not_end_the_epoch_quietly():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        batches(small_loader(Stops()))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * value for value in super().__getitem__(index))


INPUTS, TARGETS = torch.arange(60.0).reshape(20, 3), torch.arange(20)
PAIRS = TensorDataset(INPUTS, TARGETS)


@pytest.mark.parametrize(
    ("dataset", "collate_fn", "indexing_calls"),
    [
        (INPUTS, None, 1),
        (PAIRS, None, 2),
        (Subset(Subset(PAIRS, range(3, 19)), [-1, 4, 2, 9, 7]), None, 2),
        (Subset(PAIRS, [-1, -2, 0, 1]), None, 2),
        (Doubled(INPUTS, TARGETS), None, 8),
        (PAIRS, lambda samples: default_collate(samples), 8),
    ],
)
def test_tensors_are_fetched_in_one_call_where_that_is_safe(dataset, collate_fn, indexing_calls):
    loader = small_loader(dataset, mode="eval", collate_fn=collate_fn)
    with torch.profiler.profile() as profile:
        batch = next(iter(loader))
    calls = [e for e in profile.events() if e.name in ("aten::select", "aten::index_select") and not e.cpu_parent]
    expected = default_collate([dataset[index] for index in range(4)])
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected)
    assert len(calls) == indexing_calls


class KnowsEpoch(Dataset):
    epoch = opened = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch if self.opened is None else self.opened


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: ConcatDataset([Subset(data, range(4))])])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_the_dataset_is_told_the_epoch(wrap, options):
    loader = small_loader(wrap(KnowsEpoch()), **options)
    assert [batches(loader) for _ in range(3)] == [[[0] * 4], [[1] * 4], [[2] * 4]]


def test_worker_init_fn_sees_the_users_dataset():
    def open_file(worker_id):
        get_worker_info().dataset.opened = 77

    assert batches(small_loader(KnowsEpoch(), num_workers=1, worker_init_fn=open_file)) == [[77] * 4]


def test_the_state_counts_batches_handed_out_not_prefetched():
    loader, resumed = small_loader(num_workers=2, persistent_workers=True), small_loader()
    before = batches(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict() == loader.state_dict()
    resumed.set_epoch(resumed.epoch)
    assert before + batches(resumed) == batches(small_loader())


def stopped_state(source=range(24), steps=2, **options):
    loader = small_loader(source, **options)
    batches(loader, steps)
    return loader.state_dict()


def test_skipping_past_a_restored_position_warns():
    loader = small_loader()
    loader.load_state_dict(stopped_state())
    with pytest.warns(PartitionWarning, match="discards the restored position"):
        loader.set_epoch(1)


@pytest.mark.parametrize(
    ("saved", "current", "message"),
    [
        ({}, {"source": range(28)}, "size was 24 and is now 28"),
        ({}, {"seed": 3}, "seed was 0 and is now 3"),
        ({"source": Weighted(range(24), range(24))}, {"source": Weighted(range(24), range(1, 25))}, "weights was"),
        ({"source": Balanced(range(24), [0, 1] * 12)}, {"source": Balanced(range(24), [1, 0] * 12)}, "labels was"),
    ],
)
def test_changed_data(saved, current, message):
    with pytest.raises(ResumeError, match=f"{message}.*on_data_change"):
        small_loader(**current).load_state_dict(stopped_state(**saved))
    whole = batches(small_loader(**current))
    for policy, steps, expected in [
        ("warn", 2, whole[2:]),
        ("restart", 2, whole),
        ("raise", 6, []),
        ("raise", 0, whole),
    ]:
        loader = small_loader(**current, on_data_change=policy)
        with pytest.warns(PartitionWarning, match=message):
            loader.load_state_dict(stopped_state(steps=steps, **saved))
        assert batches(loader) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state | {"version": 6}, "format version 6.*Upgrade"),
        (lambda state: {}, "'version' is missing"),
        (lambda state: None, "found NoneType"),
        (lambda state: state | {"position": -1}, "negative"),
        (lambda state: state | {"position": 25}, "beyond"),
        (lambda state: state | {"epoch": "1"}, "'epoch' is '1'"),
        (lambda state: state | {"data": {}}, "'source' is missing"),
    ],
)
def test_damaged_states(damage, message):
    with pytest.raises(ResumeError, match=message):
        small_loader().load_state_dict(damage(stopped_state()))


def test_a_loader_made_before_the_launch_works_in_a_trainer():
    train = PartitionedLoader(range(32), global_batch_size=8)
    predict = PartitionedLoader(range(9), mode="eval", global_batch_size=8)
    alone = PartitionedLoader(range(32), global_batch_size=8)

    def job(rank):
        overfitted = fit(train, max_epochs=2, overfit_batches=2).trained
        return fit(train, max_epochs=2).trained, make_trainer().predict(Recorder(), predict), overfitted

    trained, predicted, overfitted = map(joined, zip(*run_ranks(2, job), strict=True))
    assert trained == batches(alone) + batches(alone)
    assert flat(predicted) == list(range(9))
    assert overfitted == trained[:2] * 2


def test_fabric_keeps_the_shards_and_a_restored_epoch():
    alone = PartitionedLoader(range(24), global_batch_size=8)
    batches(alone), batches(alone), batches(alone, 1)
    state, expected = alone.state_dict(), batches(alone)[1:] + batches(alone)

    def job(rank):
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        loader = PartitionedLoader(range(24), global_batch_size=8)
        wrapped = fabric.setup_dataloaders(loader)
        loader.load_state_dict(state)
        return batches(wrapped) + batches(wrapped)

    assert joined(run_ranks(2, job)) == expected


def test_a_subsets_indices_mean_what_they_do_in_a_stock_loader():
    def read(dataset, indices):
        return next(iter(PartitionedLoader(Subset(dataset, indices), mode="eval", batch_size=2)))

    assert read(torch.arange(10), [1, -1]).tolist() == [1, 9]
    assert ids_of(read(Noisy(4), list(np.arange(2)))) == [0, 1]
    with pytest.raises(IndexError):
        read(torch.arange(10), [1, 12])


def test_evaluation_leaves_the_epoch_of_a_dataset_that_training_shares():
    dataset = Noisy(8)
    dataset.set_epoch = (told := []).append
    train = PartitionedLoader(Subset(dataset, range(4)), batch_size=2)
    train.set_epoch(3)
    for _ in train:
        list(PartitionedLoader(Subset(dataset, range(4, 8)), mode="eval", batch_size=2))
    assert told == [3]


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_tensors_of_unsigned_ints_load(dtype):
    tokens = torch.arange(8).to(dtype)
    (batch,) = PartitionedLoader(torch.utils.data.TensorDataset(tokens), mode="eval", batch_size=8)
    assert batch[0].dtype == dtype and batch[0].tolist() == list(range(8))
    assert next(iter(PartitionedLoader(tokens, mode="eval", batch_size=8))).tolist() == list(range(8))


def test_a_trainer_that_has_only_the_loader_resumes_an_unsized_stream_at_the_batch_it_fetched_ahead():
    def loader():
        return PartitionedLoader(Stream(lambda: iter(range(20)), shuffle_buffer=8), batch_size=4)

    saver = ModelCheckpoint(".", filename="{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit(loader(), max_epochs=2, callbacks=[saver], enable_checkpointing=True).trained
    assert len(unbroken) == 10
    for step in range(1, 10):
        assert fit(loader(), None, f"step={step}.ckpt", max_epochs=2).trained == unbroken[step:], step


def test_an_upgraded_loader_refuses_a_batch_size_that_it_would_ignore():
    class Growing(Recorder):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.batch_sampler.batch_size = 2 * (self.current_epoch + 1)

    def job(rank):
        model = Growing()
        with pytest.raises(ValueError, match="reload_dataloaders_every_n_epochs=1"):
            fit(DataLoader(range(8), 2), model, strategy="ddp_partitioned", max_epochs=3)
        return len(model.trained)

    assert run_ranks(2, job) == [4, 4]
