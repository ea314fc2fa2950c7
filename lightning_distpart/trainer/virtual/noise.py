"""Seeding the generators that a model draws from, as for dropout, for each step and device. That is ``seed_model``."""

from collections.abc import Callable
from typing import Any

from lightning_distpart.order.keys import derive_key
from lightning_distpart.seeding.generators import (
    GeneratorStates,
    generator_states,
    sample_key_preserved,
    seed_accelerator,
    seed_generators,
    set_generator_states,
)
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.training import counters


class ModelSeeding(Feature):
    """Between steps the generators are the user's again, since a sampler may rely on their being alike on all ranks."""

    order = Order.VIRTUAL

    def __init__(self, run: Run, devices: range, seed: int) -> None:
        """All ranks make it together. ``devices`` are those that this rank stands for."""
        super().__init__(run)
        self._devices = devices
        self._seed = self.team.gather(seed)[0]
        self._batch_is_unseeded = False
        self._users_generators: GeneratorStates | None = None

    def around_training_batch(self, advance: Callable[..., None], *args: Any) -> None:
        self._batch_is_unseeded = True
        try:
            advance(*args)
        finally:
            self._batch_is_unseeded = False
            if self._users_generators is not None:
                set_generator_states(self._users_generators)
            self._users_generators = None

    def around_convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        """Seed before the transfer hooks, so that augmentation in those is seeded too."""
        self.on_train_batch_start()
        return convert(batch)

    def on_turn_end(self) -> None:
        self._batch_is_unseeded = True

    def on_train_batch_start(self, *_: Any) -> None:
        """Seed, unless that has been done. Lightning does not convert the batches of a ``dataloader_iter``."""
        if not self._batch_is_unseeded:
            return
        self._batch_is_unseeded = False
        self._users_generators = self._users_generators or generator_states()
        step = counters(self.trainer).epoch_batches
        self._seed_from("model", self.trainer.current_epoch, step, self._devices[self.run.turn or 0])

    def on_before_optimizer_step(self, *_: Any) -> None:
        """Noise in the update must be the same on all ranks, or the replicas would drift apart."""
        if self.model.automatic_optimization:
            self._seed_from("optimiser", self.trainer.global_step)

    def _seed_from(self, *parts: Any) -> None:
        key = derive_key(self._seed, *parts)
        with sample_key_preserved():
            seed_generators((key % 2**32, key >> 32, key, 0))  # torch and NumPy take 32 bits each, and must differ
        device = self.trainer.strategy.root_device
        if not seed_accelerator(device, key):
            raise ValueError(f"seed_model cannot seed the generator of a {device.type} device. Set seed_model=False.")
