"""`SkipBadSteps` against stock Lightning on data that lacks the bad steps, and what happens without it."""

import copy
import logging
import pickle
import time
from dataclasses import dataclass, field, replace
from datetime import timedelta

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_distpart import PartitionAudit, PartitionedDataModule, SkipBadSteps, Stream, Uniform, token_weight
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.trainer.skipping import votes
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import Recorder, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE, BATCH = 96, 4
FEATURES = torch.randn(SIZE, 3, generator=torch.Generator().manual_seed(0))
EVERY_FAULT = {13: "nan", 34: "none", 53: "no batch", 58: "inf"}


@dataclass(frozen=True)
class Case:
    """``faults`` says what a batch does if it holds a sample."""

    faults: dict = field(default_factory=EVERY_FAULT.copy)
    data: str = "stock"
    accumulate: int = 1
    virtual: int | None = None
    precision: str | None = None
    clip: float | None = None
    syncs: bool = False
    heads: bool = False
    ddp: dict = field(default_factory=dict)
    namespace: str = "lightning"

    def collate(self, ids):
        return None if "no batch" in map(self.faults.get, ids) else torch.tensor(ids)


class Steps:
    """Has BatchNorm, AdamW with weight decay, and a scheduler that follows every step."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(1)
        self.case, self.mean = case, MeanMetric(dist_sync_on_step=not case.virtual)
        self.body = torch.nn.Sequential(torch.nn.Linear(3, 5, bias=False), torch.nn.BatchNorm1d(5), torch.nn.Tanh())
        self.heads = torch.nn.ModuleList(torch.nn.Linear(5, 1) for _ in range(3 if case.heads else 1))

    def training_step(self, ids):
        faults = set(map(self.case.faults.get, ids.tolist()))
        if "none" in faults:
            return None
        inputs = FEATURES[ids] * (torch.nan if "nan" in faults else 1)
        head = self.heads[int(ids[0]) // 16 % len(self.heads)]
        loss = (head(self.body(inputs)).float() - inputs[:, :1]).square().mean()
        if self.case.syncs:
            self.log("loss", loss, sync_dist=True)
            self.mean(ids.float())
            loss = loss * token_weight(1 + ids[0] % 7)
        loss = loss + (torch.inf if "inf" in faults else 0)
        return {"loss": loss, "ids": ids} if self.case.clip else loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Steps, L.LightningModule):
    pass


class OtherModel(Steps, pl.LightningModule):
    pass


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def stock_loader(case, ids):
    rank, ranks = place()
    batches = [ids[start : start + BATCH] for start in range(rank * BATCH, len(ids), ranks * BATCH)]
    return DataLoader(range(SIZE), batch_sampler=batches, collate_fn=case.collate)


def data_of(case):
    if case.data == "stock":
        return stock_loader(case, range(SIZE))
    if case.data == "strategy":
        return DataLoader(range(SIZE), BATCH, sampler=range(SIZE), collate_fn=case.collate)
    source = Stream(range(SIZE)) if case.data == "stream" else Uniform(range(SIZE), shuffle=False)
    return PartitionedDataModule(source, batch_size=BATCH, collate_fn=case.collate, virtual_devices=case.virtual)


def fit(case, data, *callbacks, ckpt_path=None, **options):
    package, ranks = (L.pytorch if case.namespace == "lightning" else pl), place()[1]
    options = {"max_epochs": 2, "accumulate_grad_batches": case.accumulate, "gradient_clip_val": case.clip, **options}
    if case.data == "strategy":
        options["strategy"] = "ddp_partitioned"
    elif ranks > 1:
        options["strategy"] = package.strategies.DDPStrategy(find_unused_parameters=case.heads, **case.ddp)
    if case.precision == "16-mixed":
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=3)
        options["plugins"] = [package.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    else:
        options["precision"] = case.precision
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = package.Trainer(
        accelerator="cpu", devices=ranks, use_distributed_sampler=False, callbacks=list(callbacks), **options
    )
    trainer.fit((Model if package is L.pytorch else OtherModel)(case), data, ckpt_path=ckpt_path)
    return trainer


def state_of(trainer):
    optimizer = trainer.optimizers[0].state_dict()
    return {
        "model": dict(trainer.lightning_module.state_dict()),
        "optimiser": optimizer["state"],
        "rate": optimizer["param_groups"][0]["lr"],
        "scaler": trainer.precision_plugin.state_dict(),
    }


def without_bad_steps(case, devices):
    """Return the state after a stock fit that never meets the bad steps, and those steps."""
    window = devices * BATCH * case.accumulate
    bad = sorted({id_ // window for id_ in case.faults})
    ids = [id_ for id_ in range(SIZE) if id_ // window not in bad]
    healthy = replace(case, faults={}, data="stock")
    return state_of(fit(healthy, stock_loader(healthy, ids))), bad + [step + -(-SIZE // window) for step in bad]


def require_as_if_they_never_happened(case):
    trainer = fit(case, data_of(case), skipping := SkipBadSteps())
    expected, steps = without_bad_steps(case, place()[1])
    torch.testing.assert_close(state_of(trainer), expected, rtol=0, atol=0, msg=lambda text: f"{case}: {text}")
    assert skipping.skipped_steps == steps
    assert trainer.global_step == 2 * -(-SIZE // (place()[1] * BATCH * case.accumulate))
    return [parameter.tolist() for parameter in trainer.lightning_module.parameters()]


CASES = [
    Case(),
    Case({0: "no batch", 14: "none", 95: "nan"}, data="datamodule", syncs=True),
    Case({3: "nan", 45: "none", 50: "no batch", 95: "no batch"}, data="stream", accumulate=2, syncs=True),
    Case({1: "nan", 94: "none"}, accumulate=5, precision="16-mixed", clip=0.1),
    Case(data="strategy", precision="bf16-mixed", namespace="pytorch_lightning"),
    Case({13: "none", 61: "nan"}, accumulate=2, heads=True),
]


@pytest.mark.parametrize("case", [case for case in CASES if case.data != "strategy"])
def test_one_device(case):
    assert require_as_if_they_never_happened(case)


def test_two_ranks():
    first, second = run_ranks(2, lambda _: [require_as_if_they_never_happened(case) for case in CASES])
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_more_options_of_ddp(ranks):
    options = [{"static_graph": True}, {"broadcast_buffers": False}, {"gradient_as_bucket_view": True}]
    cases = [Case({0: "none", 5: "none", 29: "nan", 70: "no batch"}, ddp=one) for one in options]
    cases += [Case({20: "nan"}, accumulate=2, ddp=one) for one in options[1:]]

    def job(rank):
        return [require_as_if_they_never_happened(case) for case in cases]

    first, *others = run_ranks(ranks, job)
    assert all(other == first for other in others)


@pytest.mark.parametrize(
    ("real", "virtual"),
    [
        (1, 2),
        pytest.param(2, 4, marks=pytest.mark.slow),
        pytest.param(3, 4, marks=pytest.mark.slow),
    ],
)
def test_virtual_devices_skip_the_steps_that_real_ones_do(real, virtual):
    case = Case({2: "nan", 45: "nan", 70: "no batch"}, data="datamodule", virtual=virtual, syncs=True)
    expected, steps = run_ranks(virtual, lambda _: without_bad_steps(case, virtual))[0]

    def job(rank):
        return state_of(fit(case, data_of(case), skipping := SkipBadSteps())), skipping.skipped_steps

    state, skipped = run_ranks(real, job)[0]
    torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-5)
    assert skipped == steps


def require_exact_resumes(case, steps):
    saving = ModelCheckpoint(f"saved {case.virtual}", "{step}", every_n_train_steps=1, save_top_k=-1)
    expected = state_of(fit(case, data_of(case), whole := SkipBadSteps(), saving))
    for step in steps:
        trainer = fit(case, data_of(case), resumed := SkipBadSteps(), ckpt_path=f"{saving.dirpath}/step={step}.ckpt")
        torch.testing.assert_close(state_of(trainer), expected, rtol=0, atol=0)
        assert resumed.skipped_steps == whole.skipped_steps
    return whole.skipped_steps


@pytest.mark.slow
def test_a_resume_before_and_after_a_skipped_step():
    case = Case({17: "no batch", 44: "nan", 95: "none"}, data="stream", accumulate=2)
    assert run_ranks(2, lambda _: require_exact_resumes(case, [1, 2, 6])) == [[1, 2, 5, 7, 8, 11]] * 2
    virtual = replace(case, data="datamodule", accumulate=1, virtual=4)
    assert require_exact_resumes(virtual, [3]) == [1, 2, 5, 7, 8, 11]


def test_too_many_in_a_row_is_an_error_on_all_ranks_even_across_a_resume():
    case = Case({12: "nan", 20: "none", 28: "inf"}, data="datamodule")

    def job(rank):
        fit(case, data_of(case), SkipBadSteps(max_in_a_row=3), max_epochs=1)
        fit(case, data_of(case), SkipBadSteps(), max_steps=3).save_checkpoint("three.ckpt")
        fit(case, data_of(case), SkipBadSteps(max_in_a_row=2), ckpt_path="three.ckpt")

    for error in errors_on_ranks(2, job):
        assert type(error) is RuntimeError and "step 3 makes 3" in str(error) and "max_in_a_row=2" in str(error)
        assert "on rank 1 in batch 3, the loss is inf, with the samples [28, 29, 30, 31]" in str(error)


def test_the_log_names_the_step_the_rank_and_the_samples(caplog):
    def job(rank):
        for data in ("datamodule", "stock"):
            case = Case({17: "none", 30: "no batch"}, data=data, accumulate=2)
            fit(case, data_of(case), SkipBadSteps(), PartitionAudit(), max_steps=3)
        return [record.message for record in caplog.records if record.message.startswith("Skipped")]

    with caplog.at_level(logging.WARNING, "lightning_distpart"):
        (ours, stock), silent = run_ranks(2, job)
    assert ours == (
        "Skipped step 1, in epoch 0: on rank 0 in batch 2, training_step returned None, with the samples "
        "[16, 17, 18, 19]; on rank 1 in batch 3, the loader gave None, with the samples [28, 29, 30, 31]."
    )
    assert stock == ours and not silent


def test_hooks_get_the_outputs_and_never_meet_poisoned_buffers():
    seen = []

    class Looks(L.Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
            assert all(buffer.isfinite().all() for buffer in model.buffers())
            seen.append((sorted(outputs), "loss" in outputs and bool(outputs["loss"].isfinite())))

        def on_before_optimizer_step(self, trainer, *_):
            seen.append(trainer.global_step)

    case = Case({0: "nan", 8: "none"}, accumulate=3, clip=1.0)
    fit(case, data_of(case), Looks(), SkipBadSteps(), max_steps=2)
    good = ["ids", "loss"], True
    assert seen == [(["ids", "loss"], False), good, ([], False), good, good, 1, good]


def test_the_epochs_logged_means_leave_out_skipped_steps():
    class Logs(Recorder):
        def training_step(self, ids):
            if 22 in ids:
                return None
            factor = torch.nan if 0 in ids or 37 in ids else 1.0
            self.log("id", ids.double().mean() * factor, on_epoch=True, sync_dist=True)
            return self.loss(ids) * factor

    def job(rank):
        trainer = make_trainer(callbacks=[SkipBadSteps()], use_distributed_sampler=False, max_epochs=2)
        trainer.fit(Logs(), stock_loader(Case({}), range(48)))
        return trainer.callback_metrics["id_epoch"].item()

    kept = [*range(8, 16), *range(24, 32), *range(40, 48)]
    assert run_ranks(2, job) == [pytest.approx(sum(kept) / len(kept))] * 2


@pytest.mark.slow
def test_a_collective_that_no_vote_precedes_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(votes, "_SECONDS_BEFORE_WARNING", 0.05)

    class Syncs(Recorder):
        def training_step(self, batch):
            if not self.global_rank:
                dist.irecv(torch.zeros(1), 1).wait(timedelta(seconds=0.5))

    def job(rank):
        with pytest.raises(RuntimeError):
            try:
                make_trainer(callbacks=[SkipBadSteps()]).fit(Syncs(), DataLoader(range(4)))
            finally:
                dist.destroy_process_group()
        return "calls torch.distributed directly" in caplog.text

    assert run_ranks(2, job) == [False, True]


def test_lazy_and_constant_buffers():
    model = Model(Case({0: "nan"}))
    model.body[1] = torch.nn.LazyBatchNorm1d()
    model.register_buffer("constant", torch.ones(1).expand(3))
    make_trainer(callbacks=[SkipBadSteps()], max_steps=3).fit(model, data_of(model.case))
    assert model.body[1].running_mean.isfinite().all() and model.body[1].num_batches_tracked == 2


@pytest.mark.slow
def test_a_compiled_model():
    def job(rank):
        model = torch.compile(SkipsStepOne(), backend="eager")
        make_trainer(callbacks=[skipping := SkipBadSteps()]).fit(model, DataLoader(range(8)))
        return skipping.skipped_steps

    assert run_ranks(2, job) == [[1]] * 2


@pytest.mark.slow
def test_a_spawned_worker_that_is_sent_the_whole_trainer():
    def job(rank):
        model, options = SkipsStepOne(), {"num_workers": 1, "multiprocessing_context": "spawn"}
        data = PartitionedDataModule(range(8), batch_size=2, collate_fn=model.collate, **options)
        make_trainer(callbacks=[skipping := SkipBadSteps()]).fit(model, data)
        return skipping.skipped_steps

    assert run_ranks(2, job) == [[1]] * 2


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow)], ids=str
)
def test_the_log_names_the_samples_of_a_shuffled_stock_loader(caplog, options):
    class Noting(Recorder):
        def training_step(self, batch, batch_idx):
            if not options:
                next(iter(self.trainer.train_dataloader))  # a look at the data must not be taken for the Trainer's pass
            if 7 not in batch:
                return self.loss(batch)
            self.trained.append(batch.tolist())

    loader = DataLoader(range(40), 3, shuffle=True, **options)
    make_trainer(callbacks=[SkipBadSteps()], max_epochs=3).fit(model := Noting(), loader)
    assert [record.message.partition("samples ")[2] for record in caplog.records] == [f"{b}." for b in model.trained]
    assert len(model.trained) == 3 and "_get_iterator" not in vars(loader)


def test_the_log_names_the_batch_when_the_samples_are_not_known(caplog):
    make_trainer(callbacks=[SkipBadSteps()]).fit(Recorder(), iter([torch.ones(1), None]))
    assert "on rank 0 in batch 1, the loader gave None." in caplog.text


def test_the_trainer_is_left_as_it_was_and_can_fit_again():
    def job(rank):
        case = Case({13: "none"}, data="datamodule", syncs=True)
        trainer = fit(case, data := data_of(case), skipping := SkipBadSteps(), max_epochs=1)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model := trainer.lightning_module, data)
        assert not {"reduce", "training_step"} & {*vars(trainer.strategy), *vars(model)}
        return pickle.loads(pickle.dumps(copy.deepcopy(skipping))).skipped_steps

    assert run_ranks(2, job) == [[1, 13]] * 2


class SkipsStepOne(Recorder):
    def collate(self, ids):
        return torch.tensor(ids)

    def training_step(self, batch):
        return None if self.global_step == self.global_rank == 1 else self.loss(batch)


class Manual(Recorder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


class EvaluatesTwice(torch.optim.SGD):
    def step(self, closure=None):
        closure()
        return super().step(closure)


def with_optimizer(kind):
    model = Recorder()
    model.configure_optimizers = lambda: kind(model.parameters(), lr=0.1)
    return model


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (Manual, "manual optimisation"),
        (lambda: with_optimizer(torch.optim.LBFGS), "of LBFGS"),
        (lambda: with_optimizer(NeedsClosure), "of NeedsClosure"),
        (lambda: with_optimizer(EvaluatesTwice), "several times, as EvaluatesTwice"),
    ],
)
def test_what_cannot_be_skipped_is_refused_before_any_update(make_model, message):
    model = make_model()
    with pytest.raises((ValueError, RuntimeError), match=f"SkipBadSteps cannot.*{message}"):
        make_trainer(callbacks=[SkipBadSteps()]).fit(model, DataLoader(range(4)))
    assert model.weights == [0.5, 0]


@pytest.mark.needs(torch="2.4")
def test_a_sharding_strategy_is_refused_on_all_ranks():
    def job(rank):
        make_trainer(strategy=ModelParallelStrategy(), callbacks=[SkipBadSteps()]).fit(Recorder(), DataLoader(range(4)))

    assert all("cannot skip a step under ModelParallelStrategy" in str(error) for error in errors_on_ranks(2, job))


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_in_a_row"):
        SkipBadSteps(max_in_a_row=-1)
    with pytest.raises(ValueError, match="more than one"):
        make_trainer(callbacks=[SkipBadSteps(), type("Own", (SkipBadSteps,), {})()]).fit(Recorder(), DataLoader([1]))


LOADER_GAVE_NONE = "The train loader gave None on rank {}, in batch 1 of epoch 0, but not on all ranks"


@pytest.mark.parametrize(
    ("ranks", "case", "audited", "message"),
    [
        (2, Case({13: "no batch"}, data="datamodule"), False, LOADER_GAVE_NONE.format(1)),
        (2, Case({9: "none"}), True, "by Lightning, and it did so on rank 0, in batch 1 of epoch 0"),
        *(
            pytest.param(*values, marks=pytest.mark.slow)
            for values in [
                (2, Case({9: "no batch"}, data="strategy", syncs=True), True, LOADER_GAVE_NONE.format(0)),
                (2, Case({13: "no batch"}, accumulate=4), True, LOADER_GAVE_NONE.format(1)),
                (3, Case({21: "no batch"}, data="stream", accumulate=3, syncs=True), False, LOADER_GAVE_NONE.format(2)),
                (3, Case({12: "no batch", 16: "no batch"}, data="datamodule"), False, "but not on all ranks"),
                (2, Case({0: "none", 4: "none"}, data="datamodule"), False, "Skipping the `training_step`"),
            ]
        ),
    ],
)
def test_without_the_callback_none_is_refused_on_all_ranks(ranks, case, audited, message):
    errors = errors_on_ranks(ranks, lambda _: fit(case, data_of(case), *[PartitionAudit()] * audited), timeout=60)
    assert all(type(error) is RuntimeError and message in str(error) for error in errors), errors
    assert all("Add SkipBadSteps()" in str(error) for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_refusal_frees_the_rank_with_a_batch_whichever_of_the_others_ends_first(late):
    case, hang_up = Case({12: "no batch", 16: "no batch"}, data="datamodule"), Team.hang_up

    def job(rank):
        Team.hang_up = lambda team: (time.sleep(0.5 * (rank == late)), hang_up(team))
        fit(case, data_of(case))

    assert all("but not on all ranks" in str(error) for error in errors_on_ranks(3, job, timeout=60))


def test_without_the_callback_a_batch_of_none_on_all_ranks_is_passed_over():
    case = Case(dict.fromkeys([8, 12, 16, 20, 88, 92], "no batch"), data="datamodule")

    def job(rank):
        def collate(ids):
            time.sleep(0.7 if 12 in ids else 0)  # long enough for the other rank to be asked
            return case.collate(ids)

        data = PartitionedDataModule(Uniform(range(SIZE), shuffle=False), batch_size=BATCH, collate_fn=collate)
        ours = fit(case, data, PartitionAudit(), max_epochs=1)
        stock = fit(case, stock_loader(case, range(SIZE)), max_epochs=1)
        torch.testing.assert_close(state_of(ours), state_of(stock), rtol=0, atol=0)
        return ours.global_step

    assert run_ranks(2, job) == [9, 9]


@pytest.mark.slow
def test_a_rank_with_none_waits_no_longer_than_the_timeout():
    def job(rank):
        def collate(ids):
            time.sleep(6)
            raise OSError("The disk does not answer.")

        data = PartitionedDataModule(range(4), batch_size=1, collate_fn=collate if rank else lambda _: None)
        make_trainer(strategy=DDPStrategy(timeout=timedelta(seconds=3))).fit(Recorder(), data)

    message = str(errors_on_ranks(2, job)[0])
    assert "some other rank has not come to that batch" in message and "rank 1 has been collating" in message
