"""Training on another library's loader in every way that is compared, within one launch of two ranks."""

import hashlib
import logging
import logging.handlers
import math
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import lightning as L
import numpy as np
import torch

from lightning_distpart import PartitionAudit, PartitionWarning
from tests.ranks import run_ranks
from tests.toys import make_trainer

EPOCHS = 3
SAVED_AFTER = (1, 1)  # the epoch, and the batch in it


@dataclass(frozen=True)
class SetUp:
    """A training loader, made on each rank as the library's own manual shows."""

    library: str
    name: str
    make: Callable[[int], object]
    """Takes the rank."""
    ids: Callable[[object], object] = lambda batch: batch["id"]
    contents: Callable[[object], object] = lambda batch: batch
    prepare: Callable[[], object] = lambda: None
    """Writes the files that the ranks read."""
    use_distributed_sampler: bool = True
    draws: bool = False
    """Whether an epoch is a random draw, and not each sample once."""
    repeatable: bool = True
    """Whether two runs under "ddp" from one seed have the same batches."""
    healthy: bool = True
    """False if the ranks train on the same samples under "ddp"."""

    def __str__(self):
        return f"{self.library}: {self.name}"


@dataclass(frozen=True)
class Step:
    epoch: int
    ids: list
    digest: str


@dataclass
class Run:
    """What one rank saw in one fit."""

    steps: list[Step] = field(default_factory=list)
    length: float = math.inf
    warnings: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    findings: set[tuple[str, str]] = field(default_factory=set)
    """The audit's, each as a check's name and its status."""
    error: str = ""
    trace: str = ""


def digest(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return digest([value[key] for key in sorted(value)])
    if isinstance(value, list | tuple):
        return digest(np.array([digest(part) for part in value]))
    assert value is None or isinstance(value, str | bytes | int | float), type(value)
    return repr(value)


class Project(L.LightningModule):
    """Builds its loader in the hook, where Lightning can add a sampler to a subclass, and notes down each batch."""

    def __init__(self, setup, run, checkpoint):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.set_up, self.run, self.checkpoint = setup, run, checkpoint

    def train_dataloader(self):
        return self.set_up.make(self.global_rank)

    def on_train_start(self):
        self.run.length = self.trainer.num_training_batches

    def training_step(self, batch, batch_idx):
        ids = [int(number) for number in self.set_up.ids(batch)]
        self.run.steps.append(Step(self.current_epoch, ids, digest(self.set_up.contents(batch))))
        return self.weight.square()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.checkpoint and (self.current_epoch, batch_idx) == SAVED_AFTER:
            self.trainer.save_checkpoint(self.checkpoint)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(setup, strategy, *, audited=False, save_to=None, resume_from=None):
    run, audit = Run(), PartitionAudit()
    logger, handler = logging.getLogger("lightning_distpart"), logging.handlers.BufferingHandler(10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    L.seed_everything(0, workers=True, verbose=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            make_trainer(
                strategy=strategy,
                max_epochs=EPOCHS,
                callbacks=[audit] if audited else [],
                use_distributed_sampler=setup.use_distributed_sampler,
            ).fit(Project(setup, run, save_to), ckpt_path=resume_from)
        except Exception as error:
            run.error, run.trace = type(error).__name__, traceback.format_exc()
    logger.removeHandler(handler)
    run.log = [record.getMessage() for record in handler.buffer]
    run.warnings = [str(warning.message) for warning in caught if issubclass(warning.category, PartitionWarning)]
    verdicts = [(check, verdict.status) for entry in audit.report.passes for check, verdict in entry.checks.items()]
    run.findings = {(check, status) for check, status in verdicts if status in ("warning", "failed")}
    return run


def run_every_way(setup):
    """Return each way's `Run` on each rank."""

    def job(rank):
        return {
            "ddp": fit(setup, "ddp"),
            "ddp, audited": fit(setup, "ddp", audited=True),
            "strategy": fit(setup, "ddp_partitioned", save_to="middle.ckpt"),
            "strategy, audited": fit(setup, "ddp_partitioned", audited=True),
            "resumed": fit(setup, "ddp_partitioned", resume_from="middle.ckpt"),
        }

    setup.prepare()
    ranks = run_ranks(2, job, timeout=90)
    return {way: [runs[way] for runs in ranks] for way in ranks[0]}


def ids_in_epoch(runs, epoch):
    return [number for run in runs for step in run.steps if step.epoch == epoch for number in step.ids]


def steps_in_epochs(run):
    return [sum(step.epoch == epoch for step in run.steps) for epoch in range(EPOCHS)]


def warned(runs, words):
    return any(words in message for run in runs for message in run.warnings)


def resumed_exactly(results):
    epoch, batch = SAVED_AFTER
    return all(
        resumed.steps == unbroken.steps[sum(steps_in_epochs(unbroken)[:epoch]) + batch + 1 :]
        for unbroken, resumed in zip(results["strategy"], results["resumed"], strict=True)
    )
