import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

from lightning_distpart import (
    PartitionAudit,
    PartitionedDataModule,
    PartitionedDDPStrategy,
    PartitionedLoader,
    Uniform,
    token_weight,
)
from tests.audit.projects import Listed
from tests.ranks import errors_on_ranks, run_ranks
from tests.toys import Recorder, fit, flat, make_trainer
from tests.trainer.test_resume import Manual
from tests.trainer.test_strategy import OwnIterator
from tests.trainer.upgrading.test_streams import own_share
from tests.trainer.virtual.models import CASES, train


def data(**options):
    return PartitionedDataModule(range(48), range(7), **{"batch_size": 2} | options)


class Drawing(Recorder):
    def __init__(self):
        super().__init__()
        self.draws = []

    def training_step(self, batch, batch_idx):
        self.draws.append(torch.rand(()).item())
        return super().training_step(batch, batch_idx)


def test_gradients_are_synchronised_once_for_each_optimiser_step():
    def job(rank):
        syncs = []

        def hook(state, bucket):
            syncs.append(bucket.index())
            return allreduce_hook(None, bucket)

        class Hooked(Recorder):
            def on_train_start(self):
                self.trainer.strategy.model.register_comm_hook(None, hook)

        model = fit(data(virtual_devices=6), Hooked(), accumulate_grad_batches=2)
        return len(syncs), model.global_step, len(model.trained), model.trainer.accumulate_grad_batches

    assert run_ranks(2, job) == [(2, 2, 12, 2)] * 2


def test_evaluation_stays_on_the_real_devices_and_is_exact():
    def job(rank):
        return fit(data(batch_size=None, global_batch_size=16, virtual_devices=8)).evaluated

    batches = flat(run_ranks(2, job))
    assert sorted(flat(batches)) == list(range(7)) and max(map(len, batches)) == 2


def test_the_strategy_gives_its_virtual_devices_to_a_datamodule():
    def job(rank):
        return fit(data(), strategy=PartitionedDDPStrategy(virtual_devices=4)).weights

    assert run_ranks(2, job)[0] == fit(data(virtual_devices=4)).weights


def test_seed_model_alone_sets_ranks_apart_and_resumes_exactly_and_the_audit_notes_its_lack():
    def job(rank):
        runs = []
        for options in ({}, {"seed_model": True}, {"virtual_devices": 2, "seed_model": False}):
            L.seed_everything(3, verbose=False)
            model = fit(data(**options), Drawing(), callbacks=[audit := PartitionAudit()])
            runs.append((model.draws, "draw the same noise" in str(audit.report), torch.rand(()).item()))
        (trainer := make_trainer(max_steps=5)).fit(Drawing(), data(seed_model=True))
        trainer.save_checkpoint("stopped.ckpt")
        assert fit(data(seed_model=True), Drawing(), "stopped.ckpt").draws == runs[1][0][5:]
        return runs

    (alike, alike_too), (seeded, seeded_too), (off, off_too) = zip(*run_ranks(2, job), strict=True)
    assert alike == alike_too and off == off_too and alike[1] and not seeded[1]
    assert len(set(seeded[0] + seeded_too[0])) == 24
    assert seeded[2] == seeded_too[2], "outside a batch the ranks' generators stay in step"


@pytest.mark.slow
def test_the_audit_finds_no_fault_in_any_source():
    def job(rank):
        found = {}
        for name in CASES:
            for drop_last in (False, True):
                train(name, callbacks=[audit := PartitionAudit()], data_options={"drop_last": drop_last})
                found[name, drop_last] = [finding.detail for finding in audit.report.findings]
        return found

    for (name, _), findings in run_ranks(3, job, timeout=230)[0].items():
        stops_early = name == "shards" or name == "few shards"
        assert not [one for one in findings if not (stops_early and "No rank saw" in one)], name


def test_the_audit_counts_all_of_a_ranks_virtual_devices():
    def job(rank):
        fit(PartitionedDataModule(range(47), batch_size=2, virtual_devices=6), callbacks=[audit := PartitionAudit()])
        return audit.report

    (entry,) = (report := run_ranks(2, job)[0]).passes
    assert [(one.seen, one.dropped, one.overlap) for one in entry.ranks] == [(18, 11, 0)] * 2 and not report.findings
    assert entry.checks["agreement"].status == entry.checks["coverage"].status == "passed"


def with_strategy(loader):
    return fit(loader, strategy=PartitionedDDPStrategy(virtual_devices=4))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda rank: fit(data(virtual_devices=1)), "fewer than the 2 devices"),
        (lambda rank: fit(data(virtual_devices=4), Manual()), "manual optimisation"),
        (lambda rank: with_strategy(own_share(rank)), "takes its share from the real rank"),
        (lambda rank: with_strategy(OwnIterator(range(24), 3)), "iterator of its own"),
        (lambda rank: with_strategy(PartitionedLoader(range(24), batch_size=3)), "virtual_devices=4)"),
        (lambda rank: with_strategy(data(virtual_devices=8)), "Give it to one"),
        (lambda rank: fit(PartitionedLoader(range(24), batch_size=3, virtual_devices=4)), "does not accumulate"),
    ],
)
def test_what_cannot_be_done_is_refused_on_all_ranks(run, message):
    for error in errors_on_ranks(2, run, 30):
        assert isinstance(error, ValueError) and message in str(error), error


def test_those_are_fine_on_as_many_real_devices():
    def job(rank):
        presplit = fit(own_share(rank), strategy=PartitionedDDPStrategy(virtual_devices=2, presplit=True))
        return len(fit(data(virtual_devices=2), Manual()).trained), len(presplit.trained)

    assert run_ranks(2, job) == [(12, 4)] * 2


def test_sync_batchnorm_is_refused():
    model = Recorder()
    model.norm = torch.nn.SyncBatchNorm(1)
    with pytest.raises(ValueError, match="SyncBatchNorm needs them all at once"):
        fit(data(virtual_devices=2), model)


TOKENS = [torch.linspace(n, n + 1, 1 + n * n % 23, dtype=torch.float64) for n in range(20)]


class Tokens(Recorder):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.line.to(dtype)
        self.gradients, self.dtype_of_tokens = [], dtype

    def training_step(self, batch, batch_idx):
        return self.loss_on(batch) * token_weight(len(batch))

    def loss_on(self, tokens):
        return (self.line(tokens[:, None].to(self.dtype_of_tokens).sin()).float() - 1).square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.gradients.append(self.line.weight.grad.item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def gradient_on(documents):
    model = Tokens()
    model.loss_on(torch.cat(documents)).backward()
    return model.line.weight.grad.item()


@pytest.mark.parametrize("ranks", [1, 2])
def test_token_weight_gives_the_gradient_of_the_windows_joined_batch(ranks):
    def job(rank):
        stock = DataLoader(TOKENS[rank::ranks], collate_fn=torch.cat)
        options = {"accumulate_grad_batches": 8 // ranks, "use_distributed_sampler": False, "gradient_clip_val": 1e-3}
        module = PartitionedDataModule(
            Uniform(TOKENS, shuffle=False), batch_size=1, virtual_devices=4, collate_fn=torch.cat
        )
        scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64.0))
        return [
            fit(stock, Tokens(), **options).gradients,
            fit(module, Tokens(), accumulate_grad_batches=2).gradients,
            fit(stock, Tokens(torch.float32), plugins=[scaled], **options).gradients,
        ]

    expected = [gradient_on(TOKENS[first : first + 8]) for first in (0, 8, 16)]
    stock, virtual, mixed = run_ranks(ranks, job)[0]
    assert stock == pytest.approx(expected, rel=1e-5) == virtual and mixed == pytest.approx(expected, rel=2e-2)


def test_one_device_refuses_what_it_can_recognise():
    class SecondOrder(Recorder):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(ValueError, match="LBFGS"):
        fit(data(virtual_devices=2), SecondOrder())
    (lazy := Recorder()).norm = torch.nn.LazyBatchNorm1d(affine=False)
    with pytest.raises(ValueError, match=r"norm\.running_mean, which is lazy"):
        fit(data(virtual_devices=2), lazy)
    by_rank = DataLoader(range(24), 3, sampler=Listed(range(24), rank=0, num_replicas=1))
    assert "takes its share from the real rank" in str(errors_on_ranks(1, lambda rank: with_strategy(by_rank))[0])
