"""Equal bits on any number of devices, in float32 and bf16."""

import logging
import multiprocessing
import os
import signal
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_distpart import PartitionedDataModule, PartitionedDDPStrategy, SkipBadSteps, Uniform, token_weight
from lightning_distpart.distributed import ordered_sum
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import fit

DEVICES = 4
_drawn = torch.Generator().manual_seed(0)
ROWS = TensorDataset(torch.randn(203, 6, generator=_drawn), torch.arange(203))


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *_):
        pass


class Model(L.LightningModule):
    """Has dropout, BatchNorm, a moving average, and a schedule that is sized by the loader."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(6, 19), nn.BatchNorm1d(19), nn.Tanh(), nn.Dropout(0.2), nn.Linear(19, 1))
            self.spare = nn.Linear(6, 1)
        self.register_buffer("average", torch.zeros(19, 6))

    def loss(self, rows, ids):
        return (self.net(rows).float() - rows[:, :1].sin()).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.log("own", loss)
        return loss

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.net[0].weight.detach().to(self.average), 0.1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.1)
        self.trainer.fit_loop.setup_data()
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(self.trainer.train_dataloader))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def bits(self):
        return {name: value.reshape(-1).view(torch.uint8).tolist() for name, value in self.state_dict().items()}


class SometimesUnused(Model):
    def loss(self, rows, ids):
        return super().loss(rows, ids) + (self.spare(rows).square().mean() if ids[0] % 5 == 0 else 0)


class ByTokens(Model):
    def loss(self, rows, ids):
        return super().loss(rows, ids) * token_weight(ids.sum() % 97)


class SometimesBad(ByTokens):
    def training_step(self, batch, batch_idx):
        first = batch[1][0]
        loss = super().training_step(batch, batch_idx)
        return None if first % 41 == 0 else loss * (torch.nan if first % 43 == 0 else 1)


class Thawing(Model):
    def on_train_batch_start(self, *_):
        self.net[0].requires_grad_(self.global_step >= 3)


def data(**options):
    return PartitionedDataModule(ROWS, **{"batch_size": 4, "virtual_devices": DEVICES, "seed": 0} | options)


def outcome(model=Model, make_data=data, callbacks=(), **options):
    logger = Rows()
    options = {"max_steps": 15, "gradient_clip_val": 0.5, "log_every_n_steps": 1} | options
    model = fit(make_data(), model(), logger=logger, callbacks=[LearningRateMonitor("step"), *callbacks], **options)
    return model.bits(), repr(logger.rows)


def scaled():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=3)
    return outcome(ByTokens, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])


def skipping(**options):
    found = outcome(SometimesBad, callbacks=[skips := SkipBadSteps()], **options)
    assert 0 < len(skips.skipped_steps) < 12
    return *found, skips.skipped_steps


def with_strategy(**options):
    loader = partial(DataLoader, ROWS, 4, shuffle=True)
    return outcome(make_data=loader, strategy=PartitionedDDPStrategy(virtual_devices=DEVICES, seed=0, **options))


RUNS = {
    "float32": outcome,
    "bf16": partial(outcome, precision="bf16-mixed"),
    "true bf16": partial(outcome, precision="bf16-true"),
    "accumulation": partial(outcome, accumulate_grad_batches=5, max_steps=7),
    "unused parameters": partial(outcome, SometimesUnused),
    "tokens": partial(outcome, ByTokens, accumulate_grad_batches=2),
    "a gradient scaler": scaled,
    "skipped steps": skipping,
    "skipped windows": partial(skipping, accumulate_grad_batches=2),
    "fine-tuning": partial(outcome, Thawing),
    "the Strategy": with_strategy,
    "a static graph": partial(with_strategy, static_graph=True),
}


def all_runs(rank):
    return {name: run() for name, run in RUNS.items()}


def test_a_count_that_does_not_divide_gives_the_bits_of_one_device():
    assert run_ranks(3, lambda rank: skipping())[0] == run_ranks(1, lambda rank: skipping())[0]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_weights_buffers_and_logged_rows_have_the_bits_of_one_device(ranks, monkeypatch):
    (expected,) = run_ranks(1, all_runs)
    monkeypatch.setattr(ordered_sum, "_BUCKET_BYTES", 64)  # so that several leave during a backward pass
    first, *others = run_ranks(ranks, all_runs, timeout=200)
    for name in RUNS:
        assert first[name] == expected[name], name
        assert all(other[name][0]["net.0.weight"] == expected[name][0]["net.0.weight"] for other in others), name
    assert len({str(found[0]) for found in expected.values()}) == len(RUNS) - 1, "only a static graph changes nothing"


class Plain(Model):
    def __init__(self):
        super().__init__()
        self.net[3].p = 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def in_order(**options):
    return PartitionedDataModule(Uniform(ROWS, shuffle=False), **{"batch_size": 4} | options)


@pytest.mark.slow
def test_the_sum_is_that_of_a_plain_loop_from_the_last_device_to_the_first():
    model = Plain()
    parameters = list(model.net.parameters())
    for step in range(5):
        totals = [torch.zeros_like(one) for one in parameters]
        for device in reversed(range(3)):
            gradients = torch.autograd.grad(
                model.loss(*ROWS[12 * step + 4 * device :][0][:4].split(4), None), parameters
            )
            totals = [total + gradient for total, gradient in zip(totals, gradients, strict=True)]
        for parameter, total in zip(parameters, totals, strict=True):
            parameter.data.add_(total * (1 / 3), alpha=-0.5)

    def job(rank, **options):
        return [one.tolist() for one in fit(in_order(**options), Plain(), max_steps=5).net.parameters()]

    expected = [one.tolist() for one in parameters]
    assert run_ranks(2, partial(job, virtual_devices=3)) == [expected] * 2
    assert run_ranks(3, partial(job, bitwise=True)) == [expected] * 3


class Killed(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 145:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_300_steps_on_any_count_and_through_a_sigkill(precision):
    def job(rank, **options):
        return outcome(precision=precision, max_steps=300, **options)[0]

    saver = ModelCheckpoint(".", "killed", every_n_train_steps=140)
    saving = {"callbacks": [Killed(), saver], "enable_checkpointing": True}
    killed = multiprocessing.get_context("fork").Process(target=job, args=[0], kwargs=saving)
    killed.start()
    killed.join(100)
    assert killed.exitcode == -signal.SIGKILL
    first, *others = (run_ranks(ranks, job, timeout=200)[0] for ranks in (1, 2, 3, 4))
    assert others == [first] * 3
    assert run_ranks(3, partial(job, ckpt_path="killed.ckpt"), timeout=200)[0] == first


class Sparse(Plain):
    def __init__(self):
        super().__init__()
        self.spare = nn.Embedding.from_pretrained(torch.ones(203, 1), freeze=False, sparse=True)

    def loss(self, rows, ids):
        return super().loss(rows, ids) + self.spare(ids).square().mean()


class AllUsed(Plain):
    def __init__(self):
        super().__init__()
        del self.spare


class Hooked(AllUsed):
    def on_train_start(self):
        self.trainer.strategy.model.register_comm_hook(None, allreduce_hook)


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("lightning_distpart").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


@pytest.mark.slow
def test_where_the_order_cannot_be_fixed_the_strategy_reduces_and_that_is_said_once():
    def weights(model, ddp=None, **options):
        lines = Lines().lines
        strategy = DDPStrategy(**ddp or {})
        model = fit(in_order(**options), model(), max_epochs=2, accumulate_grad_batches=2, strategy=strategy)
        return model.net[0].weight.flatten().tolist(), sum("fixed order" in line for line in lines)

    def job(rank):
        return [
            weights(Hooked, virtual_devices=4),
            weights(Sparse, virtual_devices=4),
            weights(AllUsed, virtual_devices=4, bitwise=False),
            weights(AllUsed, {"static_graph": True}, virtual_devices=4, bitwise=False),
        ]

    expected, _ = run_ranks(4, lambda rank: weights(AllUsed))[0]
    found = run_ranks(2, job)[0]
    assert [said for _, said in found] == [1, 1, 0, 0]
    assert all(numbers == pytest.approx(expected, abs=1e-3) for numbers, _ in found)


class Reentrant(AllUsed):
    def loss(self, rows, ids):
        rows = rows.clone().requires_grad_()
        return sum(checkpoint(super(Reentrant, self).loss, rows, ids, use_reentrant=True) for _ in range(2))


class Gathering(Model):
    def loss(self, rows, ids):
        return super().loss(self.all_gather(rows).reshape(-1, 6), ids)


class TwoCounts(Model):
    def loss(self, rows, ids):
        return super().loss(rows, ids) * token_weight(3) * token_weight(4)


class SometimesByTokens(Model):
    def loss(self, rows, ids):
        return super().loss(rows, ids) * (token_weight(3) if ids[0] % 2 else 1)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: fit(data(bitwise=True), Hooked()), "bitwise=True cannot .* communication hook"),
        (lambda: fit(data(virtual_devices=3), Sparse()), "spare are sparse.* device counts: 1, 3"),
        (lambda: fit(data(virtual_devices=3), Gathering()), "training_step uses a collective.* global_batch_size"),
        (lambda: fit(data(), Model(), strategy=DDPStrategy(broadcast_buffers=False)), "broadcast_buffers=False"),
        (lambda: fit(data(), Reentrant()), "static_graph=True"),
        (lambda: fit(data(), TwoCounts()), "given 3 and 4 in one batch"),
        (lambda: fit(data(), SometimesByTokens()), "only some batches"),
    ],
)
@pytest.mark.sweep(every=5)
def test_what_would_depend_on_the_devices_is_refused_on_all_ranks(run, message):
    for error in errors_on_ranks(2, lambda rank: run(), 30):
        with pytest.raises((ValueError, RuntimeError), match=message):
            raise error


@pytest.mark.slow
def test_the_remedies_work():
    def job(rank):
        fit(data(), Reentrant(), max_steps=2, strategy=DDPStrategy(static_graph=True))
        return fit(data(virtual_devices=2), Gathering(), max_steps=2).global_step

    assert run_ranks(2, job) == [2, 2]


@pytest.mark.slow
def test_other_kernels_and_idle_time_are_said():
    def job(rank):
        lines = Lines().lines
        fit(data(virtual_devices=3), Model(), max_steps=2).trainer.save_checkpoint("saved.ckpt")
        torch.set_num_threads(2)
        os.environ["OMP_NUM_THREADS"] = "2"
        fit(data(virtual_devices=3), Model(), "saved.ckpt", max_steps=3)
        return lines

    lines = run_ranks(2, job)[0]
    assert sum("idle for 25% of the time" in line for line in lines) == 2
    assert sum("the number of threads was 1 and is 2" in line for line in lines) == 1
