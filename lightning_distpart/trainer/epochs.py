"""Telling the user's datasets and samplers the epoch before the user's hooks run, so that a call from those wins."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.runtime.epochs import EpochWatch, epoch_takers
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.sources.samplers import Replayed
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.patches import Patches


class EpochTeller:
    """For one run. Once the user has called an object's ``set_epoch``, that is left to the user."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._watches: dict[str, list[tuple[PartitionedLoader, EpochWatch]]] = {}
        """By stage."""
        patches.wrap(trainer, "save_checkpoint", self._without_watches)
        patches.on_undo(self._take_out)

    def watch(self, loaders: Any) -> None:
        """Watch the objects behind the stage's loaders, in place of those behind its earlier ones."""
        known = {id(watch.taker): watch for watch in self._all_watches()}
        self._take_out()
        pairs = [(loader, taker) for loader in _ours(loaders) for taker, _ in _takers_of(loader)]
        self._watches[internals.loader_prefix(self._trainer)] = [
            (loader, known.setdefault(id(taker), EpochWatch(taker)))
            for loader, taker in pairs
            if EpochWatch.can_stand_in(taker)
        ]
        self._put_in()

    def tell(self, loaders: Any) -> None:
        self.watch(loaders)
        for loader in _ours(loaders):
            for taker, epoch in _takers_of(loader):
                if isinstance(taker.set_epoch, EpochWatch):
                    taker.set_epoch.tell(epoch)

    def restart_outdated_workers(self) -> None:
        """Persistent workers have copies of the dataset, which the user's own calls do not reach."""
        for loader, watch in self._watches.get("train", ()):
            if watch.is_set_by_user:
                loader._iterator = None

    def _all_watches(self) -> list[EpochWatch]:
        return [watch for pairs in self._watches.values() for _, watch in pairs]

    def _put_in(self) -> None:
        for watch in self._all_watches():
            watch.put_in()

    def _take_out(self) -> None:
        for watch in self._all_watches():
            watch.take_out()

    def _without_watches(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A checkpoint may hold the dataset among its hyperparameters."""
        self._take_out()
        try:
            save(*args, **kwargs)
        finally:
            self._put_in()


def _ours(loaders: Any) -> list[PartitionedLoader]:
    return [loader for loader in flatten(loaders) if isinstance(loader, PartitionedLoader)]


def _takers_of(loader: PartitionedLoader) -> Iterator[tuple[Any, int]]:
    """Yield each object with the number that the loader's next pass would give it."""
    source, plan, start = loader.source, loader.sampler.plan, loader.sampler.start
    facts = source._facts()
    if isinstance(source, Replayed):
        for part in source.replay.parts():
            yield from ((taker, plan.first_pass(start)) for taker in epoch_takers(part))
    # Passes that run on have numbers of their own, and a Hugging Face stream is read through a copy.
    if plan.runs_on or facts.tasks or is_hugging_face_stream(source.dataset):
        return
    if plan.random_access or plan.context.training or facts.streamed:
        epoch = start.epoch if plan.random_access else plan.first_pass(start)
        yield from ((taker, epoch) for taker in epoch_takers(source.dataset))
