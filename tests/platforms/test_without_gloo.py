"""A job whose own process group is up, but in which gloo cannot connect, as on some NCCL clusters."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist

from lightning_distpart import PartitionedDataModule, Scattered, SkipBadSteps, distribute, gather_predictions
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.channels import gloo
from tests.failures.faults import outcomes, sleep_for_ever, text_of
from tests.platforms.runs import require_same_as_ddp, run_whole, run_whole_and_resumed
from tests.ranks import run_ranks, uses_gloo
from tests.toys import Recorder, fit, flat, make_trainer


def lose_the_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"


SOURCES = ["indices", "shards", "tasks by sample"]


@pytest.mark.parametrize(
    ("broken", "names"),
    [((1,), ["shards"]), *(pytest.param(ranks, SOURCES, marks=pytest.mark.slow) for ranks in [(0, 1), (1,)])],
)
def test_all_ranks_find_out_and_train_as_usual_with_one_warning(broken, names):
    def job(rank):
        if rank in broken:
            lose_the_interface()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name in names:
                run_whole_and_resumed(make_trainer, "store", name)
        return [str(one.message) for one in caught if "GLOO_SOCKET_IFNAME" in str(one.message)]

    run_ranks(2, lambda _: [run_whole(make_trainer, "ddp", name) for name in names])
    (warning,), others = run_ranks(2, job)
    assert f"on rank {broken[0]} (" in warning and "nosuch0" in warning and not others
    for name in names:
        require_same_as_ddp("store", name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_a_rank_that_fails_while_the_others_wait_for_its_connection():
    def job(rank):
        gloo._SECONDS_TO_CONNECT = 1
        if rank == 1:
            gloo._connected = lambda *_: dist.ProcessGroupGloo.create_device(interface="nosuch0")
        return Team(3).gather(rank), uses_gloo()

    assert run_ranks(3, job, timeout=30) == [([0, 1, 2], False)] * 3


@pytest.mark.filterwarnings("ignore")
def test_scatter_predictions_and_skipped_steps_and_the_store_does_not_grow():
    rows = torch.arange(6_000_000.0).view(6, -1)  # each rank's half is more than the store takes at once

    def job(rank):
        lose_the_interface()
        model = torch.nn.Linear(2, 2)
        part = distribute(model, None if rank else rows)
        is_whole = all(part[place].equal(rows[index]) for place, index in enumerate(part.original_indices))
        scattered = fit(PartitionedDataModule(Scattered(lambda: range(8)), batch_size=2), callbacks=[SkipBadSteps()])
        trainer = make_trainer()
        outputs = trainer.predict(Recorder(), PartitionedDataModule(predict=range(9), batch_size=2))
        predictions, store = gather_predictions(trainer, outputs), dist.distributed_c10d._get_default_store()
        before = store.num_keys()
        for _ in range(100):
            Team(2).gather(rank)
        return is_whole, model.weight.tolist(), flat(scattered.trained), predictions, store.num_keys() - before

    are_whole, weights, trained, predictions, growth = zip(*run_ranks(2, job), strict=True)
    assert all(are_whole) and weights[0] == weights[1] and sorted(flat(trained)) == list(range(8))
    assert predictions == (list(range(9)), None) and max(growth) < 10


class SetUp(PartitionedDataModule):
    def __init__(self, fault):
        super().__init__(range(8), batch_size=2)
        self.fault = fault

    def setup(self, stage):
        if self.trainer.global_rank == 1:
            self.fault()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fault", "stuck", "message"),
    [
        (lambda: int("x"), (), "invalid literal"),
        pytest.param(sleep_for_ever, (1,), "rank 1 has been in setup", marks=pytest.mark.slow),
    ],
)
def test_a_failed_rank_is_quoted_and_a_stuck_one_named(fault, stuck, message):
    def job(rank):
        lose_the_interface()
        with pytest.raises((ValueError, RuntimeError)) as raised:
            fit(SetUp(fault))
        return text_of(raised.value)

    assert message in outcomes(2, job, timeout=3, stuck=stuck)[0].value
