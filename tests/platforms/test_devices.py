"""What depends on the device. `make test` runs each body on the CPU, and `make test-gpu` on CUDA over NCCL."""

import json
import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import ClassVar

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart import (
    PartitionAudit,
    PartitionedDataModule,
    PartitionedLoader,
    Scattered,
    SkipBadSteps,
    Stream,
    distribute,
    gather_predictions,
    token_weight,
)
from lightning_distpart.distributed.agreement import Team
from tests.platforms.runs import SOURCES, run_whole, run_whole_and_resumed, written
from tests.ranks import run_ranks, uses_gloo
from tests.toys import Recorder, flat, make_trainer, sized

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.linspace(-1, 1, 4 * 32).view(32, 4)


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    """Only the ranks may start CUDA or run a backward pass, because they are forked."""
    device = request.param
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    if not ranks:
        pytest.skip("it needs a GPU and make test-gpu")
    backend = "gloo" if device == "cpu" else "nccl"
    return SimpleNamespace(
        device=device,
        ranks=ranks,
        backend=backend,
        run=partial(run_ranks, ranks, timeout=220, backend=backend),
        trainer=partial(make_trainer, accelerator=device, strategy="ddp"),
    )


class Net(L.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    @property
    def weights(self):
        return flat(parameter.flatten().tolist() for parameter in self.parameters())


def test_our_group_is_gloo_beside_the_jobs_own(platform):
    def job(rank):
        platform.trainer().fit(Net(), PartitionedDataModule(ROWS, batch_size=4))
        return dist.get_backend(), platform.ranks == 1 or uses_gloo()

    assert platform.run(job)[0] == (platform.backend, True)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", ["indices", "shards", "packed shards", "tasks by sample"])
def test_the_batches_of_a_cpu_run_with_the_audit_and_a_resume(platform, name):
    run_ranks(platform.ranks, lambda _: run_whole(make_trainer, "ddp", name))
    platform.run(lambda _: run_whole_and_resumed(platform.trainer, "device", name, num_workers=1, pin_memory=True))
    expected = written(f"ddp {name}", platform.ranks)
    assert written(f"device {name}", platform.ranks) == expected
    assert written(f"device resumed {name}", platform.ranks) == [steps[3:] for steps in expected]


def imitate_pinning():
    """Without an accelerator, a DataLoader pins nothing."""

    def pin(tensor, *_):
        (copy := tensor.clone()).pinned = True
        return copy

    torch.Tensor.pin_memory, torch.Tensor.is_pinned = pin, lambda tensor: hasattr(tensor, "pinned")
    torch.cuda.is_available = torch.accelerator.is_available = lambda: True
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda index: None


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.needs(torch="2.6")
def test_every_source_is_pinned(platform, workers):
    def is_pinned(make):
        loader = sized(PartitionedLoader, make(), batch_size=3, drop_last=False, num_workers=workers, pin_memory=True)
        tensors = [leaf for leaf in tree_leaves(list(loader)) if isinstance(leaf, torch.Tensor)]
        return bool(tensors) and all(tensor.is_pinned() for tensor in tensors)

    def job(rank):
        if platform.device == "cpu":
            imitate_pinning()
        return [name for name, make in SOURCES.items() if not is_pinned(make)]

    assert platform.run(job) == [[]] * platform.ranks


class Watched(torch.Tensor):
    """Counts the calls that would wait for a GPU."""

    reads: ClassVar[list[str]] = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("cpu", "item", "numpy", "tolist"):
            cls.reads.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


class OnDevice(IterableDataset):
    def __init__(self, device):
        rank = dist.get_rank()
        self.batches = torch.arange(2560 * rank, 2560 * (rank + 1), device=device).view(40, 64).as_subclass(Watched)

    def __iter__(self):
        return iter(self.batches)


def test_the_audit_reads_no_batch_on_the_device_in_an_ordinary_step(platform):
    class Counts(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx in (20, 35):  # past the first batches, and between two reviews
                self.reads = len(Watched.reads) - getattr(self, "reads", 0)
            return super().training_step(torch.ones(1, 4, device=self.device))

    def job(rank):
        audit, model = PartitionAudit(sample_id=lambda batch: batch), Counts()
        loader = DataLoader(OnDevice(platform.device), batch_size=None)
        platform.trainer(callbacks=[audit]).fit(model, loader)
        return model.reads, audit.report.passes[0].ranks[rank].unique

    assert platform.run(job) == [(0, 2560)] * platform.ranks


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize(
    ("virtual", "options"),
    [
        (3, {}),
        (4, {"precision": "bf16-mixed", "gradient_clip_val": 0.1}),
        (3, {"precision": "16-mixed", "accumulate_grad_batches": 2}),
        (2, {"precision": "16-true"}),
    ],
)
def test_virtual_devices_give_the_same_bits_on_any_device_count(platform, virtual, options):
    def job(rank):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        model = Net(dropout=0.5)
        model.net.insert(1, torch.nn.BatchNorm1d(8))
        initial = model.weights
        torch.manual_seed(rank + dist.get_world_size() if dist.is_initialized() else 7)
        data = PartitionedDataModule(ROWS, batch_size=2, virtual_devices=virtual, seed=0)
        platform.trainer(max_epochs=4, deterministic=True, **options).fit(model, data)
        assert model.weights != pytest.approx(initial, abs=1e-3)
        return model.weights

    (alone,) = run_ranks(1, job, backend=platform.backend)
    assert platform.run(job) == [alone] * platform.ranks


class Tokens(Net):
    def training_step(self, batch):
        counted = batch[:, 0] > -0.8
        return (self.net(batch)[:, 0].square() * counted).sum() / counted.sum() * token_weight(counted.sum())


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("compiled", [False, True])
def test_token_weight_gives_the_gradient_of_the_joined_batch(platform, compiled):
    def job(rank):
        graphs, model = [], Tokens()
        trained = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph) if compiled else model
        platform.trainer(max_epochs=12).fit(trained, PartitionedDataModule(ROWS, global_batch_size=32))
        return model.weights, len(graphs)

    def plain_loop(rank):
        model, counted = Net(), ROWS[ROWS[:, 0] > -0.8]
        optimizer = model.configure_optimizers()
        for _ in range(12):
            optimizer.zero_grad()
            model.training_step(counted).backward()
            optimizer.step()
        return model.weights

    (expected,) = run_ranks(1, plain_loop)
    for weights, graphs in platform.run(job):
        assert weights == pytest.approx(expected, abs=1e-5) and compiled <= graphs <= 3


def test_scattering_a_model_that_is_on_the_device_and_gathering_predictions(platform):
    class Doubles(Recorder):
        def predict_step(self, batch):
            return 2 * batch

    def job(rank):
        layer = torch.nn.Linear(2, 2, device=platform.device)
        torch.nn.init.constant_(layer.weight, rank + 1)
        part = distribute(layer, None if rank else ROWS)
        trainer, model = platform.trainer(), Doubles()
        data = PartitionedDataModule(Scattered(lambda: torch.arange(8)), predict=range(9), batch_size=2)
        trainer.fit(model, data)
        predictions = gather_predictions(trainer, trainer.predict(model, data))
        return layer.weight.sum().item(), len(part), flat(model.trained), None if rank else predictions.tolist()

    sums, sizes, trained, predictions = zip(*platform.run(job), strict=True)
    assert set(sums) == {4} and sum(sizes) == 32 and sorted(flat(trained)) == list(range(8))
    assert predictions[0] == list(range(0, 18, 2))


def test_a_bad_step_is_skipped_in_mixed_precision(platform):
    def job(rank):
        rows, model, skip = ROWS.clone(), Net(), SkipBadSteps()
        rows[5] = torch.nan
        precision = "16-mixed" if platform.device == "cuda" else "bf16-mixed"
        data = PartitionedDataModule(rows, batch_size=2, virtual_devices=4)
        platform.trainer(precision=precision, callbacks=[skip], max_epochs=2).fit(model, data)
        return len(skip.skipped_steps), json.dumps(model.weights, allow_nan=False)

    results = platform.run(job)
    assert results[0][0] == 2 and len(set(results)) == 1


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize("workers", [0, 1])
def test_another_default_device(platform, workers):
    """On the CPU, "meta" shows any tensor of ours that follows the default: it has no values."""

    def read(source):
        batches = PartitionedLoader(source, batch_size=2, num_workers=workers, pin_memory=True)
        return Team.everyone().gather([batch.tolist() for batch in batches] * 50)

    def job(rank):
        sources = [ROWS, Scattered(lambda: ROWS), Stream.from_shards(range(4), lambda shard: ROWS[shard::4])]
        with default_device("meta" if platform.device == "cpu" else "cuda"):
            unusual = list(map(read, sources))
        return unusual == list(map(read, sources))

    assert all(platform.run(job))
