"""Telling the user's datasets and samplers the epoch before the user's hooks run, so that a call from those wins."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.data.epochs import EpochWatch, epoch_takers
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.sources.adapters.replay import parts_of
from lightning_distpart.sources.adapters.samplers import Replayed
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.loaders import our_loaders, stage_loaders


class EpochTeller(Feature):
    """Once the user has called an object's ``set_epoch``, that is left to the user."""

    order = Order.EPOCHS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._watches: dict[str, list[tuple[PartitionedLoader, EpochWatch]]] = {}
        """By stage."""
        run.cleanup.callback(self._take_out)

    def on_train_start(self, *_: Any) -> None:
        """Watch the objects behind the stage's loaders, in place of those behind its earlier ones."""
        known = {id(watch.taker): watch for watch in self._all_watches()}
        self._take_out()
        self._watches[self.stage] = [
            (loader, known.setdefault(id(taker), EpochWatch(taker)))
            for loader, taker, _ in _takers(self.trainer)
            if EpochWatch.can_stand_in(taker)
        ]
        self._put_in()

    def on_train_epoch_start(self, *_: Any) -> None:
        self.on_train_start()
        for _loader, taker, epoch in _takers(self.trainer):
            if isinstance(taker.set_epoch, EpochWatch):
                taker.set_epoch.tell(epoch)

    on_validation_start = on_test_start = on_predict_start = on_train_epoch_start

    def around_epoch_reset(self, reset: Callable[[], None]) -> None:
        """End persistent workers whose copies of the dataset the user's own calls have not reached."""
        for loader, watch in self._watches.get("train", ()):
            if watch.is_set_by_user:
                loader._iterator = None
        reset()

    def around_save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A checkpoint may hold the dataset among its hyperparameters."""
        self._take_out()
        try:
            save(*args, **kwargs)
        finally:
            self._put_in()

    def _all_watches(self) -> list[EpochWatch]:
        return [watch for pairs in self._watches.values() for _, watch in pairs]

    def _put_in(self) -> None:
        for watch in self._all_watches():
            watch.put_in()

    def _take_out(self) -> None:
        for watch in self._all_watches():
            watch.take_out()


def _takers(trainer: Trainer) -> Iterator[tuple[PartitionedLoader, Any, int]]:
    """Yield each object of the stage after its loader, with the number that the loader's next pass would give it."""
    for loader in our_loaders(stage_loaders(trainer)):
        source = loader.source
        plan = loader.sampler.plan
        start = loader.sampler.start
        facts = source._facts()
        for part in parts_of(source.replay.sampler) if isinstance(source, Replayed) else ():
            for taker in epoch_takers(part):
                yield loader, taker, plan.first_pass(start)
        # Passes that run on have numbers of their own, and a Hugging Face stream is read through a copy.
        if plan.runs_on or facts.tasks or is_hugging_face_stream(source.dataset):
            continue
        if plan.random_access or plan.context.training or facts.streamed:
            for taker in epoch_takers(source.dataset):
                yield loader, taker, start.epoch if plan.random_access else plan.first_pass(start)
