"""Keeping what a resume needs from the moment of the position: the model's buffers, and the epoch's logged totals.

The position moves only at an optimiser step. A resume repeats the batches that have followed it, and they must not
count twice in BatchNorm's statistics or in a mean. The batches before it must count, though they are not repeated.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_distpart.trainer.buffers import Buffers, Tensors, copies
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.state import end_ddp_window
from lightning_distpart.trainer.internals.totals import Total, joined, set_total, totals_of_pass
from lightning_distpart.trainer.resume.tracker import TrackedFeature

Totals = dict[str, Total]


class WindowStart(TrackedFeature):
    """A window is the batches of one optimiser step."""

    _mark: object = None
    """The tracker's, when the window began."""
    _of_ranks: list[Totals] | None = None
    """If the ranks have gathered their totals since the last training batch."""
    are_together = False
    """Whether all ranks are sure to take part in a save that begins now."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._values: Tensors = []
        self._totals: Totals = {}
        self._carried: Totals = {}
        """What the epoch had summed up before the resume."""
        self._borrowed = run.cleanup.enter_context(ExitStack())
        run.cleanup.callback(self._rewind)

    def around_epoch_start(self, start: Callable[[object], None], fetcher: object) -> None:
        self._borrowed.close()
        end_ddp_window(self.trainer, has_gradients=False)  # the last epoch may have ended inside one
        self._buffers = Buffers(self.model)
        self._mark = self._of_ranks = None
        saved = self._tracker.loaded.pop("totals", None)
        own = saved[self.trainer.global_rank % len(saved)] if saved and self._tracker.resumes_inside_epoch() else {}
        self._carried = {key: Total(*fields) for key, fields in own.items()}
        self._tracker.extras["totals"] = self._saved_totals
        start(fetcher)

    def around_training_batch(self, advance: Callable[..., None], *args: Any) -> None:
        self._of_ranks = None
        if (mark := self._tracker.mark()) != self._mark:
            self._mark = mark
            if self._buffers.has_lazy:
                self._buffers = Buffers(self.model)
            self._values = copies(self._buffers.present())
            self._totals = totals_of_pass(self.trainer, training=True)
        advance(*args)

    def around_steps_end(self, end: Callable[[], None]) -> None:
        if self.trainer.training and self._carried:
            for key, total in self._with_carried(totals_of_pass(self.trainer)).items():
                set_total(self.trainer, key, total, self._borrowed)
            self._totals = self._with_carried(self._totals)
            self._carried = {}
        end()

    def around_save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.are_together:
            self.on_signal()
        save(*args, **kwargs)

    def on_signal(self) -> None:
        self._of_ranks = self.team.gather(self._totals_at_position())

    def on_save_checkpoint(self, _: object, __: object, checkpoint: dict[str, Any]) -> None:
        if self._is_in_window():
            saved = checkpoint.get("state_dict", {})
            for key, value in zip(self._buffers.keys(), self._values, strict=True):
                if key in saved and value is not None and saved[key].shape == value.shape:
                    saved[key] = value

    def _rewind(self) -> None:
        """The same for the model itself, when a fit ends inside a window."""
        if self._is_in_window():
            self._buffers.restore(self._values)

    def _is_in_window(self) -> bool:
        return self._mark is not None and self._mark == self._tracker.mark()

    def _saved_totals(self) -> list[dict[str, tuple[Any, ...]]]:
        """Where the ranks could not be asked, this one's stand for all."""
        of_ranks = self._of_ranks or [self._totals_at_position()]
        return [{key: tuple(total) for key, total in own.items()} for own in of_ranks if any(of_ranks)]

    def _totals_at_position(self) -> Totals:
        return self._with_carried(self._totals if self._is_in_window() else totals_of_pass(self.trainer, training=True))

    def _with_carried(self, totals: Totals) -> Totals:
        own = {key: total.plain() for key, total in totals.items()}
        both = {key: joined([self._carried[key], own[key]]) for key in own if key in self._carried}
        return self._carried | own | both
