"""Finding out how many virtual devices a run has, and adding the features that they need to it."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from lightning_distpart.core.migrations import count_in_steps
from lightning_distpart.distributed.ranks import require_divisible
from lightning_distpart.errors import log
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.buffers import Buffers
from lightning_distpart.trainer.hooks.run import Feature
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import beneath_device_loader
from lightning_distpart.trainer.internals.state import data_parallel_rank, ddp_of, entry_point
from lightning_distpart.trainer.internals.training import steps_take_an_iterator
from lightning_distpart.trainer.internals.turns import syncs_batch_norm
from lightning_distpart.trainer.resume.generators import GeneratorKeys
from lightning_distpart.trainer.resume.tracker import ProgressTracker
from lightning_distpart.trainer.seeds import lightning_seed
from lightning_distpart.trainer.virtual.buffers import DeviceBuffers
from lightning_distpart.trainer.virtual.gradients import AccumulatedGradients, OrderedGradients, why_not_ordered
from lightning_distpart.trainer.virtual.kernels import kernel_notices, kernels_of
from lightning_distpart.trainer.virtual.logged import DeviceLogs
from lightning_distpart.trainer.virtual.noise import ModelSeeding
from lightning_distpart.trainer.virtual.turns import Turns

Auto = bool | Literal["auto"]
"""An option that "auto" turns on with virtual devices."""
_NOT_GIVEN = (None, "auto")


class VirtualDevices(Feature):
    """It learns their number from the training loaders. Without any, it does nothing unless an option is set."""

    order = Order.VIRTUAL
    wanted: int | None = None
    """The number that the DataModule or the Strategy was given."""
    _seed_model: Auto = "auto"
    _bitwise: Auto = "auto"
    _devices = range(0)
    """Those that this rank stands for, once there is a training loader."""
    _is_pending = False
    """Whether the way of reducing the gradients has yet to be chosen."""

    def configure(self, virtual_devices: int | None, seed_model: Auto, bitwise: Auto) -> None:
        """Take the options of the DataModule or the Strategy."""
        self.wanted = _chosen("virtual_devices", self.wanted, virtual_devices)
        self._seed_model = _chosen("seed_model", self._seed_model, seed_model)
        self._bitwise = _chosen("bitwise", self._bitwise, bitwise)
        if generators := self.run.find(GeneratorKeys):
            generators.is_wanted = self._seed_model is not False

    def around_process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if self.stage == "train" and entry_point(self.trainer) == "fit":
            self._add_training_loader(beneath_device_loader(loader))
        return process(loader)

    def on_load_checkpoint(self, _: object, __: object, checkpoint: dict[str, Any]) -> None:
        count_in_steps(checkpoint)

    def around_epoch_reset(self, reset: Callable[[], None]) -> None:
        """This follows ``on_train_start``, where users give DDP their hooks, and the Tuner's trials come to it too."""
        if self._is_pending:
            self._is_pending = False
            self._choose_reduction()
        reset()

    def _add_training_loader(self, loader: Any) -> None:
        """All ranks call it together, before Lightning works out the epoch's length."""
        rank, world_size = data_parallel_rank(self.trainer)
        is_ours = isinstance(loader, PartitionedLoader)
        has_virtual_devices = is_ours and loader.sampler.plan.is_virtual
        devices = loader.sampler.plan.devices() if has_virtual_devices else range(rank, world_size, world_size)
        expected = self.wanted or (self._devices or devices).stop
        if devices.stop != expected:
            raise ValueError(
                f"virtual_devices={expected}, but a training loader gives the batches of "
                f"{devices.stop} devices. Give every one as PartitionedLoader(..., virtual_devices={expected})."
            )
        if self._devices:
            return
        self._devices = devices
        is_virtual = has_virtual_devices or self.wanted is not None
        is_seeded = is_virtual if self._seed_model == "auto" else self._seed_model
        if (is_virtual or is_seeded) and self.trainer.strategy.root_device.type == "xla":
            raise ValueError(
                "virtual_devices and seed_model do not work on XLA devices, whose generator they cannot seed for each "
                "batch. Leave them out."
            )
        if is_virtual or self._bitwise is True:
            self._is_pending = True
            if reason := _why_no_turns(self.trainer):
                self._require_real_devices(reason)
            else:
                DeviceLogs(Turns(self.run, devices))
                DeviceBuffers(self.run)
        if is_seeded:
            self.run.require(GeneratorKeys).seeds_steps = False
            ModelSeeding(self.run, devices, loader.sampler.seed if is_ours else lightning_seed() or 0)

    def _choose_reduction(self) -> None:
        """Refuse what cannot give the same run. The model has been wrapped, and the optimisers have been made."""
        trainer = self.trainer
        devices = self._devices
        self._require_real_devices(_why_not_in_turn(trainer))
        reasons = self.team.gather(_why_no_turns(trainer) or why_not_ordered(trainer))
        reason = next(filter(None, reasons), None)
        if reason and self._bitwise is True:
            raise ValueError(f"bitwise=True cannot add the gradients in a fixed order: {reason}. Leave the option out.")
        lines = []
        if self._bitwise and not reason:
            OrderedGradients(self.run.require(Turns))
            tracker = self.run.require(ProgressTracker)
            lines = kernel_notices(trainer, tracker.loaded.get("kernels", {}))
            tracker.extras["kernels"] = kernels_of(trainer).copy
        else:
            fact = f"The gradients are not added in a fixed order, because {reason or 'bitwise=False'}"
            require_divisible(devices.stop, devices.step, f"{fact}. All devices then need equal shares, and ")
            if len(devices) > 1:
                AccumulatedGradients(self.run, len(devices))
            if self._bitwise:
                lines.append(f"{fact}. So device counts round differently.")
        if spare := -devices.stop % devices.step:
            lines.append(
                f"virtual_devices={devices.stop} on {devices.step} devices leaves them idle for "
                f"{spare / (devices.stop + spare):.0%} of the time. A count that divides {devices.stop} would not."
            )
        for line in lines if trainer.is_global_zero else ():
            log.warning(line)

    def _require_real_devices(self, reason: str | None) -> None:
        virtual = self._devices.stop
        real = self._devices.step
        if reason and real < virtual:
            raise ValueError(
                f"virtual_devices={virtual} on {real} devices needs each to take several batches in turn, but "
                f"{reason}. Use {virtual} devices, or give global_batch_size without virtual_devices."
            )


def _chosen(name: str, one: Any, other: Any) -> Any:
    if other in _NOT_GIVEN:
        return one
    if one not in (*_NOT_GIVEN, other):
        raise ValueError(f"The DataModule has {name}={one}, and the Strategy {other}. Give it to one.")
    return other


def _why_no_turns(trainer: Any) -> str | None:
    """Return why a step is not one forward and one backward pass that Lightning makes."""
    if not trainer.lightning_module.automatic_optimization:
        return "manual optimisation steps in every batch"
    if steps_take_an_iterator(trainer):
        return "a training_step with dataloader_iter takes batches by itself"
    if trainer.strategy.handles_gradient_accumulation:
        return f"{type(trainer.strategy).__name__} accumulates in its own way"
    return None


def _why_not_in_turn(trainer: Any) -> str | None:
    """Return what in the model needs all devices' batches at once."""
    model = trainer.lightning_module
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers):
        return "LBFGS evaluates only the last batch again"
    if syncs_batch_norm(trainer):
        return "SyncBatchNorm needs them all at once, which plain BatchNorm does not"
    if any(getattr(module, "dist_sync_on_step", False) for module in model.modules()):
        return "a metric with dist_sync_on_step=True needs them all at once"
    if (ddp := ddp_of(trainer)) and not ddp.broadcast_buffers and Buffers(model).places:
        return "with broadcast_buffers=False, which you could leave out, each would need buffers of its own"
    if lazy := [name for name, buffer in model.named_buffers() if torch.nn.parameter.is_lazy(buffer)]:
        return f"each needs the buffer {lazy[0]}, which is lazy until you run one forward pass before the fit"
    return None
