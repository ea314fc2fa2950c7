"""Making what a model draws, such as its dropout, the same after a resume.

A checkpoint is one rank's, and may be saved when the others cannot be asked, so it cannot hold their generators.
Each rank takes a key from each of its generators when an epoch begins, and all ranks keep all the keys. The generators
are then seeded from their keys before every batch, validation and epoch. So those that were alike on two ranks stay
alike, those that were apart stay apart, and a hook that seeds one at an epoch's start has its way.

A loader that the Strategy runs as the user wrote it may shuffle with those generators. They are then seeded only for
each ``training_step``, and put back after it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_distpart.data.ids import differ
from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.generators import (
    accelerator_state,
    generator_states,
    generators_preserved,
    sample_key_preserved,
    seed_accelerator,
    seed_generators,
    set_generator_states,
)
from lightning_distpart.sources.adapters.own_loader import OwnLoader
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.training import counters
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.resume.tracker import TrackedFeature


class GeneratorKeys(TrackedFeature):
    order = Order.SUPERVISOR
    _epoch = -1
    """The one in which the keys were taken."""
    is_wanted = True
    seeds_steps = True
    """It is False where ``seed_model`` does that."""
    _is_on = _is_shared_with_data = False
    _own: Sequence[int] = ()
    """For torch, NumPy, ``random`` and the accelerator. It is empty in a run without a position."""

    def on_train_start(self, trainer: Any, _: object) -> None:
        # XLA's generator cannot be seeded for each batch, and its ranks may share the others.
        self._is_on = self.is_wanted and self._tracker.has_loader() and trainer.strategy.root_device.type != "xla"
        if not self._is_on:
            return
        self._is_shared_with_data = any(isinstance(one.source, OwnLoader) for one in flatten(trainer.train_dataloader))
        if not self._is_shared_with_data:  # a later run takes its seed for the data from torch's
            self.run.cleanup.callback(set_generator_states, generator_states())
        if saved := self._tracker.loaded.pop("generators", None):
            self._take(*saved)

    def on_train_epoch_start(self, trainer: Any, _: object) -> None:
        if self._is_on and not self._own:
            self._observe(-1)
        self._seed("epoch start")

    def around_epoch_reset(self, reset: Callable[[], None]) -> None:
        is_kept = self._own and (self._is_shared_with_data or self._epoch == self.trainer.current_epoch)
        if self._is_on and not is_kept:
            self._observe(self.trainer.current_epoch)
        reset()

    def around_training_batch(self, advance: Callable[..., None], *args: Any) -> None:
        self._seed("batch", counters(self.trainer).epoch_batches)
        advance(*args)

    def around_training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._is_shared_with_data and self._own and self.seeds_steps):
            return step(*args, **kwargs)
        with generators_preserved():
            self._seed_now("batch", counters(self.trainer).epoch_batches)
            return step(*args, **kwargs)

    def on_validation_start(self, trainer: Any, _: object) -> None:
        self._seed("validation", counters(trainer).epoch_batches)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._seed("epoch end")

    def _observe(self, epoch: int) -> None:
        states = *generator_states(), accelerator_state(self.trainer.strategy.root_device)
        texts = (repr(state.tolist() if isinstance(state, torch.Tensor) else state) for state in states)
        self._take(epoch, self.team.gather([derive_key(0, text) for text in texts]))

    def _take(self, epoch: int, of_ranks: list[list[int]]) -> None:
        """With more ranks than were saved, the new ones are apart from the old where those were from each other."""
        self._epoch = epoch
        keys = [_keys_of(rank, of_ranks) for rank in range(self.trainer.world_size)]
        self._own = keys[self.trainer.global_rank]
        self._tracker.extras["generators"] = lambda: (epoch, keys)

    def _seed(self, *place: Any) -> None:
        if self._own and not self._is_shared_with_data:
            self._seed_now(*place)

    def _seed_now(self, *place: Any) -> None:
        salt = derive_key(self.trainer.current_epoch, *place)
        *on_cpu, on_accelerator = (key ^ salt for key in self._own)
        with sample_key_preserved():
            seed_generators([*(key % 2**32 for key in on_cpu), 0])
        seed_accelerator(self.trainer.strategy.root_device, on_accelerator)


def _keys_of(rank: int, of_ranks: list[list[int]]) -> list[int]:
    lap, place = divmod(rank, len(of_ranks))
    if not lap:
        return of_ranks[place]
    of_generators = zip(*of_ranks, strict=True)
    return [derive_key(keys[place], "rank", lap) if differ(keys) else keys[0] for keys in of_generators]
