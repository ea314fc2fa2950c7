import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_distpart import (
    CustomSource,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    RankMismatchError,
    ResumeError,
)
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import fit, flat, joined


class Given(CustomSource):
    def __init__(self, make_order, **options):
        super().__init__(range(12), **options)
        self._order = make_order  # a name that the package uses too

    def order(self, seed, epoch):
        return self._order(epoch)


@pytest.mark.parametrize("form", [list, iter, torch.tensor, np.uint8, lambda indices: np.array(indices).take])
def test_two_ranks_train_on_the_given_order(form):
    def job(rank):
        source = Given(lambda epoch: form([(5 * i + epoch) % 7 for i in range(8)]), num_samples=8)
        return fit(
            PartitionedDataModule(source, batch_size=2, num_workers=1), max_epochs=2, callbacks=[PartitionAudit()]
        ).trained

    assert flat(joined(run_ranks(2, job))) == [0, 5, 3, 1, 6, 4, 2, 0, 1, 6, 4, 2, 0, 5, 3, 1]


def drawing(generator):
    return lambda positions: generator.integers(12, size=len(positions))


@pytest.mark.parametrize(
    ("make_order", "kind", "message"),
    [
        (lambda rank, epoch: np.roll(np.arange(12), rank), RankMismatchError, "order is"),
        (lambda rank, epoch: torch.randperm(12), ValueError, "two different results"),
        (lambda rank, epoch: drawing(np.random.default_rng(epoch)), ValueError, "two different results"),
        (lambda rank, epoch: range(11), ValueError, "shape (11,), where 12 integers"),
        (lambda rank, epoch: np.arange(12.0), ValueError, "float64 values"),
        (lambda rank, epoch: np.arange(12) + epoch, ValueError, "gave the index 12"),
    ],
)
def test_a_bad_order_raises_on_every_rank(make_order, kind, message):
    def job(rank):
        fit(PartitionedDataModule(Given(lambda epoch: make_order(rank, epoch)), batch_size=2), max_epochs=2)

    for error in errors_on_ranks(2, job):
        assert isinstance(error, kind) and message in str(error), error


def test_a_resume_notices_another_order():
    state = PartitionedLoader(Given(lambda _: range(12)), batch_size=2).state_dict() | {"position": 2}
    with pytest.raises(ResumeError, match="order was"):
        PartitionedLoader(Given(lambda _: range(11, -1, -1)), batch_size=2).load_state_dict(state)


def test_the_strategy_takes_it_in_a_dataloader():
    def job(rank):
        return fit(DataLoader(Given(lambda _: range(11, -1, -1)), batch_size=2), strategy="ddp_partitioned").trained

    assert flat(joined(run_ranks(2, job))) == list(range(11, -1, -1))
