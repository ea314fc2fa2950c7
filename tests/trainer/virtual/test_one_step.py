"""Lightning sees one step, and rank r looks to it like device r."""

from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_distpart import (
    Bucketed,
    MultiTask,
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    SkipBadSteps,
    Stream,
    Uniform,
    sample_ids,
    token_weight,
)
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import numbered_shards
from tests.toys import Recorder, fit, flat, make_trainer


def data(size=48, **options):
    return PartitionedDataModule(Uniform(range(size), shuffle=False), batch_size=2, virtual_devices=4, **options)


class Watching(Recorder):
    def __init__(self):
        super().__init__()
        self.started, self.ended, self.logged, self.counts = [], [], [], set()

    def on_train_batch_start(self, batch, batch_idx):
        assert sample_ids(self.trainer) == batch.tolist()
        self.started.append(batch_idx)

    def training_step(self, batch, batch_idx):
        device = batch[0].item() % 8 // 2
        self.log("own", float(device))
        self.log("mean", float(device), sync_dist=True, on_epoch=True, batch_size=device + 1)
        self.log("tokens", 245.0 + 2 * device, sync_dist=True, reduce_fx="sum")
        self.log("most", float(device), sync_dist=True, reduce_fx=torch.max)
        self.log("steps", float(batch_idx), on_step=False, on_epoch=True)
        if device == 3:
            self.log("rare", 7.0, sync_dist=True)
        return super().training_step(batch, batch_idx)

    def on_before_backward(self, loss):
        self.log("late", float(self.trained[-1][0] % 8 // 2), sync_dist=True)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        trainer = self.trainer
        self.log("end", 1.0)
        self.ended.append((batch.tolist(), sample_ids(trainer)))
        self.logged.append({name: value.item() for name, value in trainer.callback_metrics.items()})
        self.counts.add((len(trainer.train_dataloader), trainer.num_training_batches, trainer.accumulate_grad_batches))


@pytest.mark.parametrize("ranks", [1, 3])
def test_counts_hooks_and_logged_values_are_those_of_the_virtual_devices(ranks):
    def job(rank):
        model = fit(data(), Watching(), accumulate_grad_batches=2, callbacks=[audit := PartitionAudit()])
        assert not audit.report.findings and audit.report.passes[0].ranks[rank].steps == 6
        devices = range(rank, 4, ranks)
        assert model.counts == {(6, 6, 2)} and model.started == [step for step in range(6) for _ in devices]
        assert model.ended[1] == ([8 + 2 * rank, 9 + 2 * rank], flat([8 + 2 * one, 9 + 2 * one] for one in devices))
        values = {
            "own": rank,
            "mean": 1.5,
            "mean_step": 1.5,
            "tokens": 992,
            "most": 3,
            "rare": 7,
            "end": 1,
            "late": 1.5,
        }
        assert model.logged == [values] * 6
        assert model.trainer.callback_metrics["steps"] == 2.5
        return model.trainer.callback_metrics["mean_epoch"].item()

    assert run_ranks(ranks, job) == [(2 * 1 + 3 * 2 + 4 * 3) / 10] * ranks


def test_the_accumulation_may_be_raised_during_a_run_and_the_trainer_used_again():
    class Raising(Watching):
        def on_train_epoch_end(self):
            self.trainer.accumulate_grad_batches += 1

    model = fit(data(), Raising(), max_epochs=3)
    assert model.global_step == 6 + 3 + 2
    model.trainer.fit_loop.max_epochs = 4
    model.trainer.fit(model, PartitionedDataModule(Uniform(range(48), shuffle=False), batch_size=2))


class Caching(Recorder):
    """Fills a cache at its first use, as rotary embeddings do, and has a scripted layer with buffers."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.norm = torch.jit.script(torch.nn.BatchNorm1d(1))
        self.filled, self.seen = False, set()

    def training_step(self, batch, batch_idx):
        if not self.filled:
            self.cache += 1
            self.filled = True
        self.norm(batch.float()[:, None])
        self.seen.add((self.cache.sum().item(), self.norm.running_mean.data_ptr()))
        return None if batch_idx == 0 else super().training_step(batch, batch_idx)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_cache_is_left_alone_and_other_buffers_are_restored_in_place():
    model = fit(data(24), Caching(), callbacks=[SkipBadSteps()])
    assert model.seen == {(2, model.norm.running_mean.data_ptr())}
    assert model.norm.running_mean.item() == pytest.approx(0.9 * 0.85 + 1.65)  # device 0's, in the last two steps


def test_a_device_cannot_leave_a_step_alone():
    class Leaving(Recorder):
        def training_step(self, batch, batch_idx):
            return None if 4 in batch else super().training_step(batch, batch_idx)

    def collate(samples):
        return None if 4 in samples else torch.tensor(samples)

    for run in (partial(fit, data(), Leaving()), partial(fit, data(collate_fn=collate))):
        with pytest.raises(RuntimeError, match=r"None for virtual device 2 in step 0.*SkipBadSteps"):
            run()
    fit(data(collate_fn=collate), callbacks=[skips := SkipBadSteps()])
    assert skips.skipped_steps == [0]


def test_an_optimiser_that_evaluates_a_step_twice_is_refused():
    class Twice(Recorder):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            closure()
            optimizer.step(closure)

    with pytest.raises(RuntimeError, match="several times"):
        fit(data(), Twice())


EVALUATED = {
    "a dataset": lambda: range(101),
    "too few for all": lambda: range(3),
    "a stream": lambda: Stream(range(101)),
    "shards": lambda: numbered_shards([30, 9, 17, 25, 20]),
    "sized shards": lambda: numbered_shards([30, 9, 17, 25, 20], sizes=[30, 9, 17, 25, 20]),
    "a token budget": lambda: Bucketed(range(101), [3 + index % 7 for index in range(101)], max_tokens=20),
    "tasks": lambda: MultiTask({"a": range(9), "b": range(100, 190)}),
}


class Scoring(Recorder):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch["batch"] if isinstance(batch, dict) else batch, batch_idx)

    test_step = validation_step


def selections(rank):
    found = {}
    for name, make in EVALUATED.items():
        for limit in (3, 0.5) if name not in ("a stream", "shards", "too few for all") else (3,):
            model = Scoring()
            module = PartitionedDataModule(range(8), make(), batch_size=2, virtual_devices=4)
            make_trainer(limit_val_batches=limit).fit(model, module)
            found[name, limit] = flat(model.evaluated)
    trainer = make_trainer(strategy=PartitionedDDPStrategy(virtual_devices=4), limit_test_batches=3)
    trainer.test(model := Scoring(), DataLoader(range(101), 2), verbose=False)
    found["the Strategy"] = flat(model.evaluated)
    module = PartitionedDataModule(predict=range(101), batch_size=2, virtual_devices=4)
    found["predictions"] = flat(make_trainer(limit_predict_batches=3).predict(Recorder(), module))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_limit_on_evaluation_selects_the_samples_of_real_devices(ranks):
    def job(rank):
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() == 4:
            del EVALUATED["too few for all"]
        return selections(rank)

    real = run_ranks(4, job, timeout=200)
    found = run_ranks(ranks, job, timeout=200)
    assert sorted(flat(one.pop(("too few for all", 3)) for one in found)) == [0, 1, 2]
    assert sorted(flat(one["a dataset", 3] for one in real)) == list(range(24))
    for name in real[0]:
        assert sorted(flat(one[name] for one in found)) == sorted(flat(one[name] for one in real)), name


class Pairs(Recorder):
    def training_step(self, batch, batch_idx):
        assert sample_ids(self.trainer) == {name: part.tolist() for name, part in batch.items()}
        return super().training_step(torch.cat(list(batch.values())), batch_idx)


class SavesAt(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("saved.ckpt")


@pytest.mark.slow
def test_several_loaders_train_alike_and_resume_on_another_count():
    def job(rank, **options):
        loaders = {"long": DataLoader(range(60), 3), "short": DataLoader(range(24), 3)}
        model = fit(loaders, Pairs(), strategy=PartitionedDDPStrategy(virtual_devices=4, seed=0), **options)
        return model.weights, sorted({place[1] for place in model.places})

    (unbroken,) = run_ranks(1, job)
    assert run_ranks(3, partial(job, callbacks=[SavesAt()]))[0] == unbroken
    assert run_ranks(2, partial(job, ckpt_path="saved.ckpt"))[0] == (unbroken[0], [2, 3, 4])


class Computing(Recorder):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.mean(batch.float())
        self.mean.compute()


def test_a_metrics_sync_is_refused_where_the_ranks_have_unequal_numbers_of_batches():
    def job(rank):
        with pytest.raises(RuntimeError, match="could hang at the last step"):
            make_trainer().validate(Computing(), PartitionedDataModule(val=range(5), batch_size=1))
        fit(data(), Computing())
        with pytest.raises(RuntimeError, match=r"a metric's compute\(\)"):
            fit(PartitionedDataModule(range(12), batch_size=2, virtual_devices=3), Computing())

    run_ranks(2, job, timeout=30)


class Miscounting(Recorder):
    def loss(self, batch):
        return super().loss(batch) * token_weight(-1 if 2 in batch else 3)


@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        ({"collate_fn": lambda samples: None if 2 in samples else torch.tensor(samples)}, Recorder, "gave None"),
        ({}, Miscounting, "num_tokens must be"),
    ],
)
def test_a_refusal_that_one_rank_sees_reaches_all(options, model, message):
    for error in errors_on_ranks(2, lambda rank: fit(data(**options), model()), 30):
        assert message in str(error)
