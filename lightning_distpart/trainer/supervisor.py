"""What the DataModule or the Strategy adds to a run: the features that both need, and the checks of each loader."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from lightning_distpart.audit.checks.datasets import dataset_difference
from lightning_distpart.audit.observe.probes import glance_at
from lightning_distpart.audit.observe.sampling import indexed_tasks
from lightning_distpart.core.bad_samples import BadSampleLog
from lightning_distpart.core.schedule import Schedule
from lightning_distpart.errors import RankMismatchError
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer import packing  # noqa: F401  # it joins the runs that have our loaders
from lightning_distpart.trainer.auditing.callback import PartitionAudit
from lightning_distpart.trainer.driver import TrainerDriver
from lightning_distpart.trainer.epochs import EpochTeller
from lightning_distpart.trainer.evaluation import metrics  # noqa: F401  # and so does this
from lightning_distpart.trainer.evaluation.guard import UnevenStepsGuard
from lightning_distpart.trainer.evaluation.selection import Selection
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import beneath_device_loader
from lightning_distpart.trainer.internals.state import callbacks_of, entry_point, forget_interrupted_hook
from lightning_distpart.trainer.internals.training import begin_pass_again
from lightning_distpart.trainer.loaders import our_loaders
from lightning_distpart.trainer.resume.generators import GeneratorKeys
from lightning_distpart.trainer.resume.saver import PositionSaver
from lightning_distpart.trainer.resume.signals import DeferredSignals
from lightning_distpart.trainer.resume.tokens import TokenCount
from lightning_distpart.trainer.resume.tracker import ProgressTracker
from lightning_distpart.trainer.resume.unfinished import Unfinished
from lightning_distpart.trainer.seeds import RunSeeds
from lightning_distpart.trainer.skipping.missing import refuse_lone_skips
from lightning_distpart.trainer.virtual.devices import VirtualDevices
from lightning_distpart.trainer.watching import RunWatch
from lightning_distpart.trainer.xla import XlaSupport, check_shared_process

SAME_DATA_REMEDY = (
    "Every rank must be given the same whole dataset, weights, labels and seed; the splitting is done for you. "
    "Look for an unseeded split, files listed in no fixed order, or a seed or other value that depends on the rank."
)
_COMMON_OPTIONS = (
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "max_epochs",
    "max_steps",
    "val_check_interval",
)


class Supervisor(Feature):
    """Makes sure that the ranks have the same data, and hands each of our loaders over to the Trainer."""

    order = Order.SUPERVISOR
    tracker: ProgressTracker | None = None
    """It is None unless the run is a fit."""
    _position_is_pending = False
    """Lightning fetches ahead before the position has been restored. Until then, a feed's pass is empty."""

    def __init__(self, run: Run, earlier: ProgressTracker | None) -> None:
        """``earlier`` is the tracker of the owner's last fit, which a further fit of the same Trainer goes on with."""
        super().__init__(run)
        trainer = run.trainer
        forget_interrupted_hook(trainer)
        if entry_point(trainer) == "fit":
            self.tracker = earlier if earlier and earlier.follows(trainer) else ProgressTracker(trainer)
            self.tracker.join(run)
        self.seeds = RunSeeds(trainer, self.tracker)
        self.virtual = VirtualDevices(run)
        if self.tracker:
            GeneratorKeys(run)
            Unfinished(run)
            self.saver = PositionSaver.replace_in(run, self.tracker)
        # Prediction has no point that all ranks pass, and XLA has no store.
        if entry_point(trainer) != "predict" and trainer.strategy.root_device.type != "xla":
            DeferredSignals(run)
        Selection(run)
        self.guard = UnevenStepsGuard(run)
        EpochTeller(run)
        run.require(RunWatch)
        run.require(XlaSupport)
        self._loaders_checked: Counter[object] = Counter()
        self._bad_samples: dict[object, BadSampleLog] = {}

    def around_loops(self, run_loops: Callable[[], Any]) -> Any:
        """A node that was started with other options would leave the rest waiting, at some later step."""
        options = {name: getattr(self.trainer, name) for name in _COMMON_OPTIONS}
        self.team.require_agreement("the Trainer's options", options, "Start every node with the same.")
        return run_loops()

    def around_monitored_value(self, get: Callable[[str], Any], name: str) -> float | None:
        """Rank 0's stands for all. With values of their own, the ranks would step with different learning rates."""
        value = get(name)
        return self.team.gather(None if value is None else float(value))[0]

    def on_train_start(self, trainer: Any, _: object) -> None:
        refuse_lone_skips(self.run)
        # A fit that stops inside an epoch, or is not meant to stop. max_time leaves max_epochs at -1.
        has_an_end = trainer.max_steps >= 0 or trainer.max_epochs == -1 or isinstance(trainer.limit_train_batches, int)
        for loader in our_loaders(trainer.train_dataloader) if self.tracker and self.tracker.has_loader() else ():
            facts = loader.source._facts()
            if any(one.row_length for one in (facts, *(task._facts() for task in facts.tasks.values()))):
                self.run.require(TokenCount)
            if loader.sampler.plan.is_endless() and not has_an_end:
                raise ValueError(
                    "A MultiTask with a stream of unknown size and no steps_per_epoch is one endless epoch. Give the "
                    "Trainer max_steps, or the MultiTask steps_per_epoch. To train for ever, set max_epochs=-1."
                )

    def on_save_checkpoint(self, *arguments: Any) -> None:
        if self.tracker:
            self.saver.on_save_checkpoint(*arguments)

    def around_process_loader(self, process: Callable[[Any], Any], given: Any) -> Any:
        # The loader that Lightning really uses may have been made or reloaded after the check that follows setup().
        trainer = self.trainer
        stage = self.stage
        loader = beneath_device_loader(given)
        is_ours = isinstance(loader, PartitionedLoader)
        description = loader.sampler.description() if is_ours else {}
        self.team.require_agreement(f"the {stage} data", description, SAME_DATA_REMEDY)
        if not is_ours:
            return process(given)
        check_shared_process(trainer, loader)
        self._require_same_samples(loader, stage)
        processed = process(given)
        if stage == "train":
            self._drive_training(loader, direct=processed is loader)
        else:
            loader._drive_by(TrainerDriver(trainer, direct=processed is loader, skip_step=self.guard.skip_step))
        if loader.max_bad_samples:
            self._keep_bad_samples(stage, loader.sampler)
        return processed

    def around_fit(self, fit: Callable[[], None]) -> None:
        saved = self.tracker.saved_states if self.tracker and self.seeds.was_guessed else []
        # Sharded strategies restore a checkpoint only after configure_optimizers, which may have made the loader.
        for loader, state in zip(our_loaders(self.trainer.train_dataloader), saved, strict=False):
            loader.sampler.reseed(state.seed)
        fit()

    def around_epoch_start(self, start: Callable[[object], None], fetcher: object) -> None:
        """Begin the pass over a feed here, once and after the position has been set."""
        for loader in our_loaders(self.trainer.train_dataloader):
            self._drive_training(loader, direct=True)  # it may be left from an earlier fit
        start(fetcher)
        self._position_is_pending = False
        if self._has_a_feed():
            begin_pass_again(self.trainer)

    def _drive_training(self, loader: PartitionedLoader, *, direct: bool) -> None:
        self._position_is_pending = True
        loader._drive_by(TrainerDriver(self.trainer, direct=direct, too_early=self._is_too_early))

    def _is_too_early(self) -> bool:
        return self._position_is_pending and self._has_a_feed()

    def _has_a_feed(self) -> bool:
        return not all(loader.sampler.plan.random_access for loader in our_loaders(self.trainer.train_dataloader))

    def _require_same_samples(self, loader: PartitionedLoader, stage: str) -> None:
        """Compare a few samples among the ranks. What cannot be read or compared proves nothing."""
        audits = [one for one in callbacks_of(self.trainer) if isinstance(one, PartitionAudit)]
        # An audit compares more, except in prediction.
        if self.team.is_alone or any(stage != "predict" or "agreement" in audit._options.skip for audit in audits):
            return
        datasets = [loader.source.dataset] if loader.source._facts().indexed else indexed_tasks(loader).values()
        for dataset in datasets:
            probes = self.team.gather(glance_at(loader, dataset, tolerant=loader.max_bad_samples > 0))
            if difference := dataset_difference(probes):
                raise RankMismatchError(
                    f"Ranks disagree on the {stage} data: {difference}. {SAME_DATA_REMEDY} If they differ on purpose, "
                    'add the callback PartitionAudit(skip=("agreement",)).'
                )

    def _keep_bad_samples(self, stage: str, schedule: Schedule) -> None:
        """A reloaded loader goes on with the count of the one whose place it takes, if that had the same data."""
        loading = stage, self.trainer.current_epoch
        key = stage, self._loaders_checked[loading], repr(schedule.description())
        self._loaders_checked[loading] += 1
        schedule.ledger.bad_samples = self._bad_samples.setdefault(key, schedule.ledger.bad_samples)
