"""Giving each virtual device buffers of its own, such as BatchNorm's running statistics."""

from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lightning_distpart.trainer import internals

Tensors = list[torch.Tensor]


class _Slot(NamedTuple):
    """Where a buffer is kept."""

    module: torch.nn.Module
    name: str


class DeviceBuffers:
    """The model holds the buffers of this rank's first virtual device, except during another one's batch.

    DDP begins each optimiser step with rank 0's buffers on all devices, and each then updates its own. So what lasts is
    what virtual device 0 has seen.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._slots: dict[str, _Slot] = {}
        self._at_window_start: Tensors = []
        self._window: int | None = None
        """The optimiser steps before the window under way."""
        self._of_turn: dict[int, Tensors] = {}
        self._set_aside: tuple[int, Tensors] | None = None
        self._hook: RemovableHandle | None = None

    def start_batch(self, turn: int) -> None:
        if self._window != self._trainer.global_step:
            self._start_window()
        if turn and self._slots:
            own = self._of_turn.pop(turn, None) or _copies(self._at_window_start)
            self._set_aside = turn, self._swap(own)

    def end_batch(self, *, is_last_of_window: bool) -> None:
        """``is_last_of_window`` says that the device has no more batches before the optimiser step."""
        self._remove_hook()
        if self._set_aside is not None:
            (turn, first), self._set_aside = self._set_aside, None
            own = self._swap(first)
            if not (is_last_of_window and internals.broadcasts_buffers(self._trainer)):
                self._of_turn[turn] = own

    def rewind(self, checkpoint: dict[str, Any]) -> None:
        """A resume replays an unfinished window, whose batches must not update the buffers twice."""
        saved = checkpoint.get("state_dict", {})
        if self._window == self._trainer.global_step:
            saved.update(
                (key, value) for key, value in zip(self._slots, self._at_window_start, strict=True) if key in saved
            )

    def _start_window(self) -> None:
        model, self._window = self._trainer.lightning_module, self._trainer.global_step
        slots = {
            f"{path}.{name}".removeprefix("."): _Slot(module, name)
            for path, module in model.named_modules(remove_duplicate=False)
            for name, value in module._buffers.items()
            if value is not None and not torch.nn.parameter.is_lazy(value)
        }
        if slots != self._slots or internals.broadcasts_buffers(self._trainer):
            self._of_turn = {}
        self._slots = slots
        self._note_buffers()
        if slots and self._trainer.global_rank and isinstance(self._trainer.strategy.model, DistributedDataParallel):
            self._hook = model.register_forward_pre_hook(self._note_buffers)  # by then DDP has sent rank 0's

    def _note_buffers(self, *_: object) -> None:
        self._remove_hook()
        self._at_window_start = _copies(self._present())

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def _present(self) -> Tensors:
        return [getattr(module, name) for module, name in self._slots.values()]

    def _swap(self, tensors: Tensors) -> Tensors:
        """Put other tensors in place, and return those that were there. DDP keeps the first device's."""
        present = self._present()
        for (module, name), tensor in zip(self._slots.values(), tensors, strict=True):
            module._buffers[name] = tensor
        return present


def _copies(tensors: Tensors) -> Tensors:
    """A buffer that several modules share stays shared."""
    distinct = {id(tensor): tensor for tensor in tensors}
    copies = {address: tensor.detach().clone() for address, tensor in distinct.items()}
    return [copies[id(tensor)] for tensor in tensors]
