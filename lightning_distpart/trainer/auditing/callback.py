"""The audit callback."""

import pickle
import tempfile
import uuid
import weakref
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_distpart import errors
from lightning_distpart.arguments import flag, one_of
from lightning_distpart.audit.auditor import AuditOptions
from lightning_distpart.audit.leakage import Selections
from lightning_distpart.audit.observe.records import SampleId
from lightning_distpart.audit.report import CHECKS, AuditReport, summary
from lightning_distpart.audit.results import PASSED, LoaderReport, not_checked
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.trainer.auditing.run import AuditRun
from lightning_distpart.trainer.hooks.launcher import call_in_launching_process
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.logged import logger_step
from lightning_distpart.trainer.internals.state import launches_ranks_anew
from lightning_distpart.trainer.namespaces import PickledCallback

# In the order of raising: a cause comes before what follows from it.
_ERRORS = {
    "steps": errors.UnevenStepsError,
    "reseeding": errors.DatasetDistributedNondeterministic,
    "determinism": errors.DatasetLocallyNondeterministic,
    "agreement": errors.DatasetDistributedNondeterministic,
    "peers": errors.PeerMismatchError,
    "overlap": errors.ShardOverlapError,
    "leakage": errors.DataLeakError,
    "logging": errors.AuditError,
}
_audits: "weakref.WeakValueDictionary[uuid.UUID, PartitionAudit]" = weakref.WeakValueDictionary()


class PartitionAudit(PickledCallback):
    """A callback that checks that a run's data is the same on all devices and that its shards do not overlap.

    It works in any Lightning project, with any loaders. It watches what training, validation and testing really
    consume, and changes neither the data nor the random state. Prediction is not audited. Every rank raises the same
    error. Rank 0 prints a summary when a run ends.

    Args:
        on_violation: ``"raise"``, or ``"warn"`` to turn errors into warnings. Uneven steps still raise, because the run
            would hang.
        strict: Whether also to refuse augmentation from the global generators or the dataset's own, and samples that
            depend on earlier reads. Model parallelism needs that.
        skip: The names of checks to leave out. Those that can raise an error are ``"agreement"``, ``"determinism"``,
            ``"reseeding"``, ``"overlap"``, ``"steps"``, ``"leakage"``, ``"peers"`` and ``"logging"``. Those that only
            warn are ``"coverage"``, ``"reshuffle"``, ``"padding"``, ``"replicas"`` and ``"tasks"``.
        sample_id: A function from a batch to one id for each of its samples, or the key of the batch's field that holds
            them. It lets streams, and datasets that differ between ranks, be checked for partial overlap.

    Raises:
        TypeError: If ``sample_id`` is not a function, string or int.
        ValueError: If ``on_violation`` or a name in ``skip`` is unknown.
        DatasetDistributedNondeterministic: During a run, if an index gives different samples on different ranks
            (``"agreement"``), or a read reseeds a global generator (``"reseeding"``).
        DatasetLocallyNondeterministic: If two reads of one index differ (``"determinism"``).
        ShardOverlapError: If ranks or workers get the same samples (``"overlap"``).
        UnevenStepsError: If ranks would train on different numbers of batches (``"steps"``).
        DataLeakError: If held-out samples are among the training samples (``"leakage"``).
        PeerMismatchError: If tensor-parallel peers get different data (``"peers"``).
        AuditError: If ranks sync logged values under different names or in different orders (``"logging"``). It is also
            the base class of the six errors above.

    Examples:
        >>> import lightning as L
        >>> import torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from torch.utils.data import DataLoader
        >>> from lightning_distpart import PartitionAudit
        >>> audit = PartitionAudit()
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1, max_epochs=1, limit_val_batches=0, callbacks=[audit],
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(BoringModel(), DataLoader(torch.randn(20, 32), batch_size=5))  # doctest: +ELLIPSIS
        PartitionAudit (fit): no findings.
          train: passed ...
        >>> audit.report.findings
        []
    """

    _KEPT = ("_report", "_token")

    def __init__(
        self,
        *,
        on_violation: Literal["raise", "warn"] = "raise",
        strict: bool = False,
        skip: Iterable[str] = (),
        sample_id: SampleId | None = None,
    ) -> None:
        super().__init__()
        if not (sample_id is None or callable(sample_id) or isinstance(sample_id, str | int)):
            raise TypeError(f"sample_id must be a function of a batch, or the key of its ids, not {sample_id!r}.")
        names = [skip] if isinstance(skip, str) else skip
        skipped = frozenset(one_of("skip", name, CHECKS) for name in names)
        self._on_violation = one_of("on_violation", on_violation, ("raise", "warn"))
        self._options = AuditOptions(flag("strict", strict), skipped, sample_id)
        self._report = AuditReport()
        self._trained: Selections = {}
        self._run: AuditRun | None = None
        self._warned: set[tuple[str, str]] = set()
        self._passes_of_run: list[LoaderReport] = []
        self._token = uuid.uuid4()
        _audits[self._token] = self

    @property
    def report(self) -> AuditReport:
        """An `AuditReport` with each rank's counts and each check's verdict. Print it, or read its ``findings``."""
        if self._run is None and (path := self._parcel_path()).exists():
            self._report.passes = pickle.loads(path.read_bytes())
            path.unlink(missing_ok=True)
        return self._report

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Start to watch the run's loaders. Lightning calls this when a run begins.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
            stage: The kind of run. ``"predict"`` is not audited.
        """
        self._run = None
        if trainer.is_global_zero:
            self._report = self.report  # with what an earlier launch has left
        if stage == "predict":
            return
        if stage == "fit":
            self._trained = {}
        self._warned = set()
        self._passes_of_run = []
        self._run = AuditRun(Run.of(trainer), self._options, self._trained, partial(self._conclude, trainer))
        call_in_launching_process(trainer, _deliver, self._token, self._report)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Print the summary on rank 0, and stop watching. Lightning calls this when a run ends.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
            stage: The kind of run, which the summary names.
        """
        if self._run is not None and trainer.is_global_zero:
            # Printed, since a log line of this level is hidden by default.
            print(summary(getattr(stage, "value", stage), self._passes_of_run), flush=True)
        self._run = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Stop watching. Lightning calls this.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
            exception: The exception that ends the run.
        """
        if self._run is not None:
            self._run.on_failure(exception)
        self._run = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Begin the audit of training. Lightning calls this.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
        """
        if self._run is not None:
            self._run.start_training()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        """Note that a training batch begins. Lightning calls this."""
        if self._run is not None:
            self._run.start_training_batch()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Note that a training batch has ended. Lightning calls this."""
        if self._run is not None:
            self._run.end_training_batch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the finished training epoch, and add it to the report. Lightning calls this.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
        """
        if self._run is not None:
            self._run.end_training_epoch()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Check the finished validation or test, and add it to the report. Lightning calls this.

        Args:
            trainer: The running Trainer.
            pl_module: The model.
        """
        if self._run is not None:
            self._run.end_evaluation()

    on_test_epoch_end = on_validation_epoch_end

    def _arguments(self) -> dict[str, Any]:
        return {"on_violation": self._on_violation, **vars(self._options)}

    def _parcel_path(self) -> Path:
        """Where a spawned or forked rank leaves the report at an error, which comes back as text alone."""
        return Path(tempfile.gettempdir(), f"lightning_distpart-audit-{self._token}")

    def _conclude(self, trainer: Trainer, entry: LoaderReport, final: bool) -> None:
        """Keep a finished pass, warn of what is new, and raise what has failed."""
        checks = entry.checks
        checks.update(dict.fromkeys(self._options.skip & checks.keys(), not_checked("skipped")))
        raising = _ERRORS if self._on_violation == "raise" else ["steps"]
        fatal = [check for check in raising if checks.get(check, PASSED).status == "failed"]
        if final or fatal:
            self.report.passes.append(entry)
            self._passes_of_run.append(entry)
        if fatal and launches_ranks_anew(trainer):
            if trainer.is_global_zero:
                self._parcel_path().write_bytes(pickle.dumps(self.report.passes))
            Team(trainer.world_size).wait_for_all()  # the launcher kills all ranks when the first has raised
        if fatal:
            raise _ERRORS[fatal[0]](checks[fatal[0]].detail)
        if not trainer.is_global_zero:
            return
        for check, verdict in checks.items():
            if verdict.status in ("failed", "warning") and (entry.loader, check) not in self._warned:
                self._warned.add((entry.loader, check))
                if not final:  # its pass may never end
                    self._passes_of_run.append(replace(entry, checks={check: verdict}))
                errors.warn(verdict.detail)
        if final and entry.ranks:
            for logger in trainer.loggers:
                logger.log_metrics(_logged_totals(entry), step=logger_step(trainer))


def _deliver(token: uuid.UUID, report: AuditReport) -> None:
    if audit := _audits.get(token):
        audit.report.passes = report.passes


def _logged_totals(entry: LoaderReport) -> dict[str, float]:
    totals = {"dropped": entry.ranks[0].dropped}
    for name in ("seen", "repeated", "overlap"):
        counts = [getattr(rank, name) for rank in entry.ranks]
        totals[name] = None if None in counts else sum(counts)
    return {f"audit/{entry.loader}/{name}": float(total) for name, total in totals.items() if total is not None}
