"""Telling the user's datasets and samplers the epoch before the user's hooks run, so that a call from those wins."""

from collections.abc import Iterator
from typing import Any

from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.runtime.epochs import Announcement, epoch_takers
from lightning_distpart.sources.libraries import is_hugging_face_stream
from lightning_distpart.sources.samplers import Replayed
from lightning_distpart.trainer.loaders import flatten


class AnnouncedEpoch:
    """The announcements for one pass of training or evaluation."""

    def __init__(self) -> None:
        self._made: list[tuple[PartitionedLoader, Announcement]] = []

    def announce(self, loaders: Any) -> None:
        self.withdraw()
        for loader in flatten(loaders):
            for taker, epoch in _takers_of(loader) if isinstance(loader, PartitionedLoader) else ():
                if Announcement.can_stand_in(taker):
                    self._made.append((loader, Announcement(taker, epoch)))

    def restart_outdated_workers(self) -> None:
        """Persistent workers have copies of the dataset, which the user's own call has not reached."""
        for loader, announcement in self._made:
            if announcement.was_overridden:
                loader._iterator = None

    def withdraw(self) -> None:
        while self._made:
            self._made.pop()[1].withdraw()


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
