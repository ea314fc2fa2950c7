import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_distpart import PartitionedDataModule, PartitionedLoader, Weighted, sample_seed
from lightning_distpart.seeding.generators import generators_preserved, position_seeds, seed_generators
from tests.ranks import run_ranks
from tests.toys import Noisy, Recorder, fit, flat, joined


def samples(source, epochs=1, **options):
    loader = PartitionedLoader(source, **{"batch_size": 4} | options)
    return [flat(batch.tolist() for batch in loader) for _ in range(epochs)]


class RecordsDraws(Recorder):
    def training_step(self, batch, batch_idx):
        self.trained.append(batch.tolist())
        return self.loss(batch)


@pytest.mark.parametrize("workers", [[0], pytest.param(range(4), marks=pytest.mark.slow)])
def test_a_sample_draws_the_same_in_every_layout_and_shares_no_draw(workers):
    def job(rank):
        torch.manual_seed(0)
        datamodules = [PartitionedDataModule(Noisy(16), global_batch_size=4, num_workers=k) for k in workers]
        return [fit(data, RecordsDraws(), max_epochs=2).trained for data in datamodules]

    runs = [joined(ranks) for world_size in (1, 2) for ranks in zip(*run_ranks(world_size, job), strict=True)]
    assert all(run == runs[0] for run in runs)
    draws = [np.float32(draw) for sample in flat(runs[0]) for draw in sample[1:]]
    assert len(set(draws)) == len(draws) == 2 * 16 * 3


def test_a_sample_drawn_twice_is_augmented_twice():
    [drawn] = samples(Weighted(Noisy(1), [1], num_samples=8))
    assert len({sample[1] for sample in drawn}) == 8


def test_evaluation_draws_the_same_every_epoch_and_on_every_layout():
    loader = PartitionedLoader(Noisy(7), mode="eval", batch_size=2, rank=1, world_size=2)
    loader.set_epoch(5)
    [alone] = samples(Noisy(7), mode="eval")
    assert flat(batch.tolist() for batch in loader) == [alone[2], alone[3], alone[6]]


@pytest.mark.slow
def test_the_seeds_of_an_epoch_never_collide():
    seeds = position_seeds(0, "train", 0, np.arange(10**6))  # hashing would give about 116 collisions in each column
    assert [len(np.unique(column)) for column in seeds.T] == [10**6] * 4


def test_the_seeds_are_pinned():
    assert position_seeds(1, "train", 2, np.array([3, 2**32 + 3])).tolist() == [
        [3212086916, 4143245205, 2727565769, 3967239571],
        [3985812032, 1026500900, 316151234, 286946160],
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_models_generators_are_left_alone(workers, monkeypatch):
    def next_draws(between):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        np.random.normal(), random.gauss(0, 1)  # each keeps a second value for the next call
        between()
        return torch.rand(()).item(), np.random.normal(), np.random.rand(), random.gauss(0, 1), random.random()

    def load():
        with monkeypatch.context() as patch:
            if not workers:  # DataLoader itself seeds a worker with torch.manual_seed
                patch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("CUDA was reseeded"))
            samples(Noisy(8), num_workers=workers)

    assert next_draws(load) == next_draws(lambda: None)


@pytest.mark.parametrize(
    "wrap", [lambda data: Subset(data, torch.arange(8)), lambda data: Subset(ConcatDataset([data]), range(8))]
)
def test_seeding_holds_behind_wrappers(wrap):
    assert samples(wrap(Noisy(8)), batch_size=2) == samples(Noisy(8))


class Batched(Noisy):
    batched_calls = 0

    def __getitems__(self, indices):
        self.batched_calls += 1
        return [self[index] for index in indices]


def test_a_batched_dataset_is_seeded_for_each_batch_unless_asked():
    dataset = Batched(8)
    by_batch = samples(Subset(dataset, range(8)))
    assert dataset.batched_calls == 2
    assert by_batch == samples(dataset, num_workers=2) != samples(Noisy(8))
    assert samples(dataset, seed_samples=True) == samples(Noisy(8))


def test_a_hugging_face_dataset_keeps_its_batched_reads():
    datasets = pytest.importorskip("datasets")
    calls = []
    table = datasets.Dataset.from_dict({"id": list(range(8))})
    table.set_transform(lambda rows: calls.append(len(rows["id"])) or {"id": rows["id"]})
    assert sorted(flat(batch["id"].tolist() for batch in PartitionedLoader(table, batch_size=4))) == list(range(8))
    assert calls == [4, 4]


def test_with_seeding_off_the_dataset_draws_from_the_models_generators():
    torch.manual_seed(3)
    [drawn] = samples(Noisy(4), seed_samples=False)
    torch.manual_seed(3)
    assert [sample[1] for sample in drawn] == [torch.rand(()).item() for _ in range(4)]


def test_a_random_collate_fn_is_seeded_for_each_step_and_rank():
    def draws(**options):
        options |= {"batch_size": 2, "world_size": 2, "collate_fn": lambda _: torch.tensor([random.random()])}
        return flat(flat(samples(range(8), epochs=2, rank=rank, **options)) for rank in range(2))

    assert draws() == draws(num_workers=2)
    assert len(set(draws())) == 8


class Private(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.random.RandomState(sample_seed()).rand()


def test_sample_seed_keys_a_private_generator():
    drawn = samples(Private(), epochs=2)
    assert drawn == samples(Private(), epochs=2, batch_size=2, num_workers=1, seed_samples=False)
    assert len(set(flat(drawn))) == 16


def test_outside_a_loader_sample_seed_follows_torchs_generator():
    samples(Private())
    torch.manual_seed(0)
    first, second = Private()[0], Private()[0]
    torch.manual_seed(0)
    assert Private()[0] == first != second


def test_numpys_stream_is_unbroken_also_with_a_spare_normal_draw():
    def draws(read):
        np.random.seed(0)
        return [(read(), read(), draw())[-1] for draw in [np.random.randn, np.random.rand, np.random.randn] * 5]

    batches = iter(PartitionedLoader(Noisy(30), batch_size=1))
    assert draws(lambda: next(batches)) == draws(int)


class Keys:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return sample_seed()


def test_sample_seed_is_the_same_with_seeding_off():
    on, off = (torch.cat(list(PartitionedLoader(Keys(), batch_size=8, seed_samples=flag))) for flag in (True, False))
    assert on.tolist() == off.tolist() and len(on.unique()) == 24


def test_pythons_generator_is_seeded_as_by_random_seed():
    random.gauss(0, 1)  # which leaves a spare draw behind
    with generators_preserved():
        seed_generators([1, 2, 3, 4])
        assert random.getstate() == random.Random(3).getstate()
