"""The callback that the DataModule or the Strategy adds to a Trainer for the length of one run."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.tokens import check_before_syncing
from lightning_distpart.order.steps import Padding
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.bad_samples import BadSampleLog
from lightning_distpart.runtime.schedule import Schedule
from lightning_distpart.runtime.state import SavedState
from lightning_distpart.sources.replay import SamplerRecord
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.driver import TrainerDriver
from lightning_distpart.trainer.epochs import EpochTeller
from lightning_distpart.trainer.evaluation import UnevenStepsGuard, reduce_without_truncating
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.namespaces import EitherCallback
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.resume import ProgressTracker, repeat_epoch_start
from lightning_distpart.trainer.same_data import SAME_DATA_REMEDY, require_same_samples
from lightning_distpart.trainer.seeds import RunSeeds, lightning_seed
from lightning_distpart.trainer.skipping.missing import refuse_lone_skips
from lightning_distpart.trainer.upgrading.following import follow_samplers
from lightning_distpart.trainer.virtual.run import VirtualRun
from lightning_distpart.trainer.watching import RunWatch
from lightning_distpart.trainer.xla import DirectReads, agree_through_strategy, check_shared_process


class Supervisor(EitherCallback):
    """Checks that ranks agree, keeps metrics exact and tracks the position. It leaves the Trainer as it found it."""

    def __init__(self, trainer: Trainer, tracker: ProgressTracker | None) -> None:
        internals.require_names(trainer)
        self._trainer, self._tracker = trainer, tracker
        self.patches = Patches()
        self._position_is_pending = False
        """Lightning fetches ahead before the position has been restored. Until then, a feed's pass is empty."""
        self.virtual = VirtualRun(trainer, self.patches)
        self.seeds = RunSeeds(trainer, tracker)
        self._epochs = EpochTeller(trainer, self.patches)
        self._watch = RunWatch(trainer, self.patches)
        self._loaders_checked: Counter[object] = Counter()
        self._bad_samples: dict[object, BadSampleLog] = {}
        self._guard = UnevenStepsGuard(trainer, self.patches)
        # First, so that the position is up to date when another callback saves a checkpoint.
        internals.set_callbacks(trainer, [self, *internals.callbacks_of(trainer)])

        strategy, reduce = trainer.strategy, trainer.strategy.reduce
        self.patches.wrap(strategy, "setup_environment", self._set_up_environment)
        DirectReads(trainer, self.patches, PartitionedLoader)
        self.patches.wrap(strategy, "process_dataloader", self._check_loader)
        self.patches.wrap(strategy, "reduce", reduce_without_truncating)
        self.patches.wrap(strategy, "reduce", self._guard.reduce)
        self.patches.wrap(strategy, "all_gather", self._guard.all_gather)
        for collective in ("reduce", "all_gather", "broadcast"):
            self.patches.wrap(strategy, collective, self._guard.collective)
        self.patches.wrap(strategy, "barrier", self._guard.barrier)
        self.patches.on_undo(check_before_syncing(self._guard.check_sync))
        internals.rebind_logged_values(trainer, reduce)
        internals.forget_interrupted_hook(trainer)
        if tracker is not None:
            internals.wrap_fit(self.patches, trainer, self._fit)
            internals.wrap_epoch_reset(self.patches, trainer, self._start_epoch)
            internals.wrap_fetch_start(self.patches, trainer, self._start_fetching)
            internals.on_loaders_ready(self.patches, trainer, self._follow_validation_samplers)
            refuse_lone_skips(trainer, self.patches)

    def loaded_position(self, number: int) -> tuple[SavedState | None, SamplerRecord | None]:
        return (None, None) if self._tracker is None else self._tracker.loaded_position(number)

    def saved_padding(self) -> Padding | None:
        """Return the padding that the run began with. Another would change its samples and its steps."""
        return None if self._tracker is None else self._tracker.pads

    def pad_where_ranks_sync(self) -> None:
        """For a project that was written for Lightning's padded evaluation: pad where we would otherwise refuse."""
        self._guard.pad_in_place_of_refusing()

    def detach(self) -> None:
        trainer, reduce = self._trainer, self._trainer.strategy.reduce
        self._position_is_pending = False
        if self._tracker is not None:
            self._tracker.stop()
        self.virtual.stop(replays_window=self._has_position())
        self.patches.undo()
        internals.rebind_logged_values(trainer, reduce)
        internals.set_callbacks(trainer, [other for other in internals.callbacks_of(trainer) if other is not self])

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._watch.report(exception)
        self.detach()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._tracker is not None:
            self._tracker.load_checkpoint(checkpoint)
            self.virtual.load_checkpoint(checkpoint)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._tracker is not None:
            self.virtual.set_up()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.virtual.save_checkpoint(checkpoint, replays_window=self._has_position())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs.watch(trainer.train_dataloader)
        self.virtual.start_fit()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs.tell(trainer.train_dataloader)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.virtual.start_batch()

    def on_after_backward(self, *_: Any) -> None:
        self.virtual.end_backward()

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.virtual.start_optimizer_step()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.virtual.end_backward()
        if self._tracker is not None:
            self._tracker.end_batch()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._tracker is not None:
            self._tracker.end_epoch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs.tell(trainer.val_dataloaders)
        self.virtual.start_validation()
        if self._tracker is not None:
            self._tracker.note_validation("running")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.virtual.end_validation()
        if self._tracker is not None:
            self._tracker.note_validation("done")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epochs.tell(getattr(trainer, f"{internals.loader_prefix(trainer)}_dataloaders"))

    on_predict_start = on_test_start

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            loader = flatten(getattr(trainer, f"{internals.loader_prefix(trainer)}_dataloaders"))[dataloader_idx]
            schedule = loader.sampler if isinstance(loader, PartitionedLoader) else None
            self._guard.watch(schedule, _evaluation_steps(trainer, dataloader_idx))
        self._guard.watch_for_uneven_end()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _has_position(self) -> bool:
        """Whether a later fit would go on from the last optimiser step, and replay what has followed it."""
        return self._tracker is not None and self._tracker.progress() is not None

    def _set_up_environment(self, set_up: Callable[[], None]) -> None:
        set_up()
        agree_through_strategy(self._trainer, self.patches)

    def _check_loader(self, process: Callable[[Any], Any], given: Any) -> Any:
        # The loader that Lightning really uses may have been made or reloaded after the check that follows setup().
        name, loader = internals.loader_prefix(self._trainer), internals.beneath_device_loader(given)
        ours = isinstance(loader, PartitionedLoader)
        Team(self._trainer.world_size).require_agreement(
            f"the {name} data", loader.sampler.description() if ours else {}, SAME_DATA_REMEDY
        )
        if ours:
            check_shared_process(self._trainer, loader)
            require_same_samples(self._trainer, loader, name)
        if ours and name != "train":
            self._guard.check_model(loader.sampler)
            self._guard.check_limit(loader.sampler, getattr(self._trainer, f"limit_{name}_batches"))
        if name == "train" and self._tracker is not None:
            self.virtual.add_training_loader(loader, lightning_seed() or 0)
        processed = process(given)
        if name != "train" and (hint := self._guard.announce_uneven_steps(loader, name)):
            self._watch.hints[name] = hint
        if ours and name == "train":
            self._position_is_pending = True
            self._drive_training(loader, direct=processed is loader)
        elif ours:
            loader._drive_by(
                TrainerDriver(
                    self._trainer, direct=processed is loader, exact_means=True, skip_step=self._guard.skip_step
                )
            )
        if ours and loader.max_bad_samples:
            self._keep_bad_samples(name, loader.sampler)
        return processed

    def _keep_bad_samples(self, name: str, schedule: Schedule) -> None:
        """A reloaded loader goes on with the count of the one whose place it takes, if that had the same data."""
        loading = name, self._trainer.current_epoch
        key = name, self._loaders_checked[loading], repr(schedule.description())
        self._loaders_checked[loading] += 1
        schedule.ledger.bad_samples = self._bad_samples.setdefault(key, schedule.ledger.bad_samples)

    def _drive_training(self, loader: PartitionedLoader, *, direct: bool) -> None:
        loader._drive_by(TrainerDriver(self._trainer, direct=direct, too_early=self._is_too_early))

    def _is_too_early(self) -> bool:
        return self._position_is_pending

    def _start_fetching(self, start: Callable[[object], None], fetcher: object) -> None:
        """Begin the pass over a feed here, once and after the position has been set."""
        ours = [loader for loader in flatten(self._trainer.train_dataloader) if isinstance(loader, PartitionedLoader)]
        for loader in ours:
            self._drive_training(loader, direct=True)  # it may be left from an earlier fit
        self._position_is_pending = True
        start(fetcher)
        self._position_is_pending = False
        if not all(loader.sampler.plan.random_access for loader in ours):
            internals.begin_pass_again(self._trainer)

    def _active_tracker(self) -> ProgressTracker | None:
        # The Tuner runs the training loop for its trials with the callbacks taken out.
        return self._tracker if self in internals.callbacks_of(self._trainer) else None

    def _fit(self, run: Callable[[], None]) -> None:
        if tracker := self._active_tracker():
            loader = self._trainer.train_dataloader
            # Sharded strategies restore a checkpoint only after configure_optimizers, which may have made the loader.
            if isinstance(loader, PartitionedLoader) and self.seeds.was_guessed and tracker.saved_states:
                loader.sampler.reseed(tracker.saved_states[0].seed)
            tracker.before_fit()
            if not self._trainer.lightning_module.automatic_optimization:
                self.patches.on_undo(tracker.count_raw_steps())
        run()

    def _start_epoch(self, reset: Callable[[], None]) -> None:
        trainer, tracker = self._trainer, self._active_tracker()
        self._epochs.restart_outdated_workers()
        is_resumed = tracker is not None and tracker.resumes_inside_epoch()
        if lengths := follow_samplers(trainer, trainer.train_dataloader, keeps_lengths=is_resumed):
            internals.set_training_lengths(trainer, lengths)
            repeat_epoch_start(trainer)  # so that the progress bar has the new length
        self.virtual.start_epoch()
        if tracker is not None:
            tracker.start_epoch(reset)
        else:
            reset()

    def _follow_validation_samplers(self, loaders: object) -> None:
        if internals.loader_prefix(self._trainer) == "val":
            internals.set_validation_lengths(self._trainer, follow_samplers(self._trainer, loaders))


def _evaluation_steps(trainer: Trainer, dataloader_idx: int) -> int | float:
    if trainer.predicting:  # a repeated batch would be a second prediction
        return math.inf
    name = "sanity_val" if trainer.sanity_checking else internals.loader_prefix(trainer)
    return getattr(trainer, f"num_{name}_batches")[dataloader_idx]  # type: ignore[no-any-return]
