"""SLURM's requeue signal and SIGTERM, to some ranks in the middle of a step."""

import itertools
import os
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_distpart import PartitionedDataModule, Stream
from lightning_distpart.distributed import agreement
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.meeting import Meeting
from lightning_distpart.distributed.watching import brief_watch
from tests.ranks import run_ranks
from tests.toys import Recorder, make_trainer


class Scheduled(Recorder):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.mean = self.trainer.callback_metrics["loss"].item()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Sends(L.Callback):
    """Signals this rank in a hook of step 3. The steps that follow are slow, so that the others hear of it in time."""

    def __init__(self, number, hook):
        self.number, self.is_sent = number, False
        if hook:
            setattr(self, hook, self.send)

    def send(self, trainer, *_):
        if trainer.global_step >= 3 and not self.is_sent:
            self.is_sent = True
            os.kill(os.getpid(), self.number)

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step >= 3 and not list(Path().glob("*.ckpt")):
            time.sleep(0.1)

    on_validation_batch_end = on_train_batch_end


DATA = {
    "indices": lambda: PartitionedDataModule(range(192), batch_size=2),
    "shards": lambda: PartitionedDataModule(Stream.from_shards([120, 50, 20], range), batch_size=2, virtual_devices=3),
    "strategy": lambda: DataLoader(range(192), 2, shuffle=True),
    "validation": lambda: PartitionedDataModule(range(192), range(101), batch_size=2, eval_batch_size=1),
}


def train(data, ckpt_path=None, **options):
    torch.manual_seed(0)
    if data == "strategy":
        options |= {"strategy": "ddp_partitioned", "accumulate_grad_batches": 2}
    if data == "validation":
        options |= {"val_check_interval": 3, "max_steps": 6, "max_epochs": 1}
    make_trainer(**options).fit(model := Scheduled(), DATA[data](), ckpt_path=ckpt_path)
    return model


def under_slurm(rank, size):
    """Its variables, and an ``scontrol`` that writes down its arguments."""
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS=str(size), SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
    os.environ.update(SLURM_NTASKS_PER_NODE=str(size), SLURM_NODEID="0")
    os.environ.update(PATH=f"{Path.cwd()}:{os.environ['PATH']}")
    return SLURMEnvironment()


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("data", "hooks"),
    [
        ("indices", ["on_train_batch_start", "on_before_backward"]),
        ("indices", ["on_before_zero_grad"]),
        ("shards", [None, "on_after_backward"]),
        ("strategy", [None, None, "on_before_optimizer_step"]),
        ("validation", [None, "on_validation_batch_start"]),
    ],
)
def test_the_requeue_signal_saves_once_and_the_resumed_run_is_the_unbroken_one(data, hooks):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> calls\n')
    Path("scontrol").chmod(0o755)

    def signalled(rank):
        model = train(data, plugins=under_slurm(rank, len(hooks)), callbacks=Sends(signal.SIGUSR1, hooks[rank]))
        return model.weights

    def resumed(rank):
        whole, rest = train(data), train(data, "hpc_ckpt_1.ckpt")
        assert 0 < len(rest.trained) < len(whole.trained) and rest.trained == whole.trained[-len(rest.trained) :]
        assert rest.weights == whole.weights and rest.mean == pytest.approx(whole.mean)
        assert rest.evaluated == whole.evaluated
        return whole.weights

    assert run_ranks(len(hooks), signalled, timeout=60) == run_ranks(len(hooks), resumed)
    assert [path.name for path in Path().glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    assert Path("calls").read_text() == "requeue 7\n"


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("data", "to"), [("shards", [1]), ("strategy", [0]), ("indices", [0, 1]), ("validation", [1])])
def test_sigterm_ends_all_ranks_after_one_step(data, to):
    def terminated(rank):
        hook = "on_validation_batch_start" if data == "validation" else "on_before_backward"
        with pytest.raises(SystemExit):
            callbacks = [Sends(signal.SIGTERM, rank in to and hook), OnExceptionCheckpoint(".", "stop")]
            train(data, callbacks=callbacks, enable_checkpointing=True)

    def resumed(rank):
        whole, rest = train(data), train(data, "stop.ckpt")
        assert 0 < len(rest.trained) < len(whole.trained) and rest.trained == whole.trained[-len(rest.trained) :]
        assert rest.weights == whole.weights and rest.mean == pytest.approx(whole.mean)

    run_ranks(2, terminated, timeout=60)
    run_ranks(2, resumed)


def test_sigterm_in_the_last_step_is_not_lost():
    def job(rank):
        with pytest.raises(SystemExit):
            train("indices", max_steps=4, callbacks=Sends(signal.SIGTERM, rank and "on_before_backward"))

    run_ranks(2, job, timeout=60)


@pytest.mark.slow
def test_sigterm_to_one_rank_ends_a_validation_by_itself_on_all():
    def job(rank):
        sends, model = Sends(signal.SIGTERM, None), Recorder()
        sends.on_validation_batch_start = lambda *_: rank and os.kill(os.getpid(), signal.SIGTERM)
        sends.on_validation_batch_end = lambda *_: time.sleep(0.1)
        with pytest.raises(SystemExit):
            make_trainer(callbacks=sends).validate(model, DATA["validation"]())
        return len(model.evaluated)

    first, second = run_ranks(2, job, timeout=60)
    assert first == second < 40


def test_ranks_that_are_far_apart_stop_at_the_same_point_each_time():
    def job(rank):
        with brief_watch(alone=False):
            meeting, stops, point = Meeting(Team(3)), [], 0
            while len(stops) < 2:
                point += 1
                time.sleep(0.01 + 0.005 * rank)
                if meeting.is_at((point,), wanted=rank == 2 - len(stops) and point > 5):
                    stops.append(point)
                    dist.barrier()
        return stops

    first, *others = run_ranks(3, job, timeout=60)
    assert others == [first, first] and first[0] > 6


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("has_sent", [True, False])
def test_a_second_fit_runs_after_ctrl_c_inside_an_exchange(has_sent):
    """It finds rank 0 before a step's exchange. Rank 1 may have begun its own, whose note needs a second collective."""

    def job(rank):
        expected = train("shards").weights
        channel, calls = agreement._channel(), itertools.count()
        start = channel.start_gather

        def interrupted(value, purpose, patience):
            if purpose.name == "EXCHANGE" and next(calls) == 8:
                if rank and has_sent:
                    start("long " * 1000, purpose, patience)
                dist.barrier()
                raise KeyboardInterrupt
            return start(value, purpose, patience)

        channel.start_gather = interrupted
        with pytest.raises(SystemExit):
            train("shards")
        return train("shards").weights == expected

    assert run_ranks(2, job, timeout=60) == [True, True]
