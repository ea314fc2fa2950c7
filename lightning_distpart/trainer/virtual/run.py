"""One fit with virtual devices, or with the model's generators seeded."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.order.keys import derive_key
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.seeding import (
    generators_preserved,
    sample_key_preserved,
    seed_generators,
    seeds_from_key,
)
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.virtual.accumulation import Accumulation
from lightning_distpart.trainer.virtual.buffers import DeviceBuffers

SeedModel = bool | Literal["auto"]


class VirtualRun:
    """It learns the number of virtual devices from the training loaders. Without any, it does nothing unless asked."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self.wanted: int | None = None
        """The number that the DataModule or the Strategy was given."""
        self._seed_model: SeedModel = "auto"
        self._devices: range | None = None
        self._seed = 0
        self._accumulation: Accumulation | None = None
        self._buffers: DeviceBuffers | None = None
        self._is_seeded = self._takes_iterator = False
        self._is_last_of_window = False
        self._after_batch = ExitStack()

    def configure(self, virtual_devices: int | None, seed_model: SeedModel) -> None:
        if None not in (self.wanted, virtual_devices) and self.wanted != virtual_devices:
            raise ValueError(
                f"The DataModule has virtual_devices={self.wanted}, and the Strategy {virtual_devices}. Give it to one."
            )
        if {self._seed_model, seed_model} == {True, False}:
            raise ValueError("The DataModule and the Strategy have opposite values of seed_model. Give it to one.")
        self.wanted = self.wanted or virtual_devices
        self._seed_model = self._seed_model if seed_model == "auto" else seed_model

    def add_training_loader(self, loader: object, default_seed: int) -> None:
        """All ranks call it together, before Lightning works out the epoch's length."""
        trainer, (rank, world_size) = self._trainer, internals.data_parallel_rank(self._trainer)
        devices, is_virtual = range(rank, world_size, world_size), self.wanted is not None
        if isinstance(loader, PartitionedLoader) and loader.sampler.plan.is_virtual:
            devices, is_virtual = loader.sampler.plan.devices(), True
        expected = self.wanted or (self._devices or devices).stop
        if devices.stop != expected:
            raise ValueError(
                f"virtual_devices={expected}, but a training loader ({type(loader).__name__}) gives the batches of "
                f"{devices.stop} devices. Give every one as PartitionedLoader(..., virtual_devices={expected})."
            )
        if self._devices is not None:
            return
        self._devices, self._takes_iterator = devices, internals.steps_take_an_iterator(trainer)
        self._is_seeded = is_virtual if self._seed_model == "auto" else self._seed_model
        if len(devices) > 1:
            self._refuse_what_cannot_accumulate()
            self._accumulation = Accumulation(trainer, self._patches, len(devices))
        if is_virtual:
            self._buffers = DeviceBuffers(trainer)
        if is_virtual or self._is_seeded:
            internals.wrap_training_batch(self._patches, trainer, self._run_batch)
        if self._is_seeded:
            seed = loader.sampler.seed if isinstance(loader, PartitionedLoader) else default_seed
            self._seed = Team(trainer.world_size).gather(seed)[0]
            # The first thing that is done to a batch, so that augmentation in the transfer hooks is seeded too.
            self._patches.wrap(trainer.precision_plugin, "convert_input", self._seed_and_convert)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker may be sent the whole Trainer."""
        return {**vars(self), "_after_batch": ExitStack(), "_buffers": None}

    def start_epoch(self) -> None:
        if self._accumulation is not None:
            self._accumulation.start_epoch()

    def start_batch(self) -> None:
        trainer = self._trainer
        if self._is_seeded and self._takes_iterator:  # then no batch is converted
            self._seed_generators()
        if self._buffers is not None and trainer.accumulate_grad_batches > 1:
            taken, turns = internals.counters(trainer).epoch_batches, self._turns()
            left_in_window = trainer.accumulate_grad_batches - taken % trainer.accumulate_grad_batches
            self._is_last_of_window = left_in_window <= turns
            self._buffers.start_batch(taken % turns)

    def end_batch(self) -> None:
        if self._buffers is not None:
            self._buffers.end_batch(is_last_of_window=self._is_last_of_window)

    def save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._buffers is not None:
            self._buffers.rewind(checkpoint)

    def _turns(self) -> int:
        return len(self._devices or ()) or 1

    def _run_batch(self, advance: Callable[..., None], *args: Any) -> None:
        if self._accumulation is not None:
            self._accumulation.scale()
        with self._after_batch:
            self._after_batch.callback(self.end_batch)  # its hook is skipped if the batch fails, or ends the epoch
            advance(*args)

    def _seed_and_convert(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self._trainer.training and internals.who_reads() is None:
            self._seed_generators()
        return convert(batch)

    def _seed_generators(self) -> None:
        assert self._devices is not None
        counted, turns, device = internals.counters(self._trainer), self._turns(), self._trainer.strategy.root_device
        turn = counted.epoch_batches % turns
        key = derive_key(self._seed, "model", (counted.total_batches - turn) // turns, self._devices[turn])
        # Between batches the generators are the user's again: a sampler may rely on their being alike on all ranks.
        self._after_batch.enter_context(generators_preserved())
        with sample_key_preserved():
            seed_generators(seeds_from_key(key))
        if device.type != "cpu":
            _seed_accelerator(device, key >> 1)

    def _refuse_what_cannot_accumulate(self) -> None:
        trainer, reason = self._trainer, None
        assert self._devices is not None
        if not trainer.lightning_module.automatic_optimization:
            reason = "manual optimisation steps in every batch"
        elif self._takes_iterator:
            reason = "a training_step with dataloader_iter takes batches by itself"
        elif trainer.strategy.handles_gradient_accumulation:
            reason = f"{type(trainer.strategy).__name__} accumulates in its own way"
        if reason is not None:
            raise ValueError(
                f"virtual_devices={self._devices.stop} on {self._devices.step} devices needs the Trainer to accumulate "
                f"gradients, but {reason}. Use {self._devices.stop} devices, or leave virtual_devices out."
            )
        layers = trainer.lightning_module.modules()
        is_synced = any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in layers)
        if is_synced and trainer.is_global_zero:
            warnings.warn(
                f"SyncBatchNorm sees the batches of the {self._devices.step} real devices, not those of all "
                f"{self._devices.stop} virtual ones, so the run depends on the device count. Use plain BatchNorm.",
                PartitionWarning,
                stacklevel=2,
            )


def _seed_accelerator(device: torch.device, seed: int) -> None:
    """Lightning has made this rank's device the current one, which is all that these seed."""
    if (manual_seed := getattr(getattr(torch, device.type, None), "manual_seed", None)) is None:
        raise ValueError(f"seed_model cannot seed the generator of a {device.type} device. Set seed_model=False.")
    manual_seed(seed)
