"""The callback that stays with a Trainer, since that can save a checkpoint after its run has ended or failed."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.state import add_callback, callbacks_of, remove_callback
from lightning_distpart.trainer.internals.training import drop_loader_states
from lightning_distpart.trainer.namespaces import InternalCallback
from lightning_distpart.trainer.resume.saved import EXTRAS_KEY, STATE_KEY, find_progress
from lightning_distpart.trainer.resume.tracker import ProgressTracker


class PositionSaver(InternalCallback):
    """Puts the tracker's extras into checkpoints, and its position too unless a DataModule does."""

    saves_position = False

    def __init__(self, tracker: ProgressTracker) -> None:
        self.tracker = tracker

    @staticmethod
    def of(trainer: Trainer) -> "PositionSaver | None":
        return next((one for one in callbacks_of(trainer) if isinstance(one, PositionSaver)), None)

    @staticmethod
    def replace_in(run: Run, tracker: ProgressTracker) -> "PositionSaver":
        """It joins the callbacks only when the run ends, because Lightning spends time on each in every hook."""
        remove_callback(run.trainer, PositionSaver.of(run.trainer))
        run.cleanup.callback(add_callback, run.trainer, saver := PositionSaver(tracker))
        return saver

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (progress := self.tracker.progress()) is None:
            return
        if self.saves_position and find_progress(checkpoint) is None:
            checkpoint[STATE_KEY] = {STATE_KEY: progress.to_dict()}
            drop_loader_states(checkpoint)  # they are not used, and plain DDP could not load them
        if self.tracker.follows(trainer):
            checkpoint[EXTRAS_KEY] = self.tracker.saved_extras()
