"""Running the watchdog during a run of a Trainer, so that a wait which fails says who was missing."""

import atexit
from collections.abc import Callable
from typing import Any

from lightning_distpart.distributed import timeouts
from lightning_distpart.distributed.agreement import close_channel, renew_channel
from lightning_distpart.distributed.diagnosis import Place
from lightning_distpart.distributed.watching import Watch, stuck_ranks
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import (
    current_hook,
    entry_point,
    evaluation_batch,
    launched_process,
    strategy_timeout,
)

_STAGES = {"train": "training", "sanity_check": "the sanity check", "validate": "validation", "test": "testing"}


class RunWatch(Feature):
    """Tells the watchdog where this rank is, and passes an error that ends its run on to the other ranks."""

    order = Order.WATCH
    _watch: Watch | None = None
    _is_in_loops = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.hints: dict[str, str] = {}
        """By the prefix of a stage's loaders: why a collective in one of its steps would hang."""

    def start(self) -> None:
        """Call it once the process group is up."""
        if self._watch is not None:
            return
        given = strategy_timeout(self.trainer)
        timeouts.of_strategy = None if given == timeouts.DEFAULT_TIMEOUT else given
        renew_channel()
        ending = f"finished trainer.{entry_point(self.trainer)}"
        self._watch = Watch(self._place, ending, alone=self.trainer.world_size == 1, whole_run=True)
        self._watch.start()
        self.run.cleanup.callback(_stop, self._watch)

    def around_launch(self, launch: Callable[[], None]) -> None:
        launch()
        self.start()

    def around_loops(self, run_loops: Callable[[], Any]) -> Any:
        self._is_in_loops = True
        return run_loops()

    def on_failure(self, error: BaseException) -> None:
        if self._watch is None:
            return
        self._watch.report(error)
        if isinstance(error, KeyboardInterrupt):  # it finds the ranks in different places, so the next run begins anew
            close_channel()
        # Lightning's launcher leaves the other ranks to end by themselves, which one that is stuck never does.
        for rank in stuck_ranks(error):
            if process := launched_process(self.trainer, rank):
                atexit.register(process.kill)

    def _place(self) -> Place:
        trainer = self.trainer
        hook = current_hook(trainer)
        if not self._is_in_loops:
            return Place(f"in {hook or 'the set-up'} of trainer.{entry_point(trainer)}")
        stage = _STAGES.get(getattr(trainer.state.stage, "value", ""), "prediction")
        within = f"in {hook or stage}"
        if trainer.training:
            return Place(within, f"at step {trainer.global_step}")
        step = f"at batch {evaluation_batch(trainer)} of {stage}"
        if entry_point(trainer) == "fit":
            step += f", after step {trainer.global_step}"
        is_in_step = hook.endswith(("_step", "_batch_start", "_batch_end"))
        return Place(within, step, self.hints.get(self.stage) if is_in_step else None)


def _stop(watch: Watch) -> None:
    watch.stop()
    timeouts.of_strategy = None
    renew_channel()
