"""Keeping and restoring a model's buffers, such as BatchNorm's running statistics.

Each virtual device begins with the same, `SkipBadSteps` undoes what a skipped step has done to them, and a checkpoint
undoes what a resume will do again.
"""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

Tensors = list[Any]
"""A tensor for each of a model's buffers, or None for one that is gone."""
# FSDP and activation checkpointing put these into a module's path, and leave them out of its state_dict.
_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Buffers:
    """The places of the buffers that a model has now, and would save.

    One that is not persistent is a cache. Plain attributes may say how far it is filled, so it is left alone.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.places: list[tuple[str, torch.nn.Module, str]] = []
        """For each, its module's path, its module and its name."""
        self._lazy: list[Any] = []
        """The modules that have no statistics yet."""
        for path, module in model.named_modules(remove_duplicate=False):
            for name, buffer in module._buffers.items():
                if is_lazy(buffer):
                    self._lazy.append(module)
                elif buffer is not None and name not in module._non_persistent_buffers_set:
                    self.places.append((path, module, name))
        self.has_lazy = bool(self._lazy)

    def keys(self) -> list[str]:
        """Return their keys in a checkpoint's ``state_dict``."""
        paths = ([*path.split("."), name] for path, _, name in self.places)
        return [".".join(part for part in parts if part and part not in _WRAPPERS) for parts in paths]

    def present(self) -> Tensors:
        return [getattr(module, name, None) for _, module, name in self.places]

    @torch.no_grad()
    def restore(self, saved: Tensors) -> None:
        """Write these values into the model's own tensors, and reset the statistics that did not exist before."""
        for buffer, value in zip(self.present(), saved, strict=True):
            # A buffer that has grown is a cache, which the model relies on, so it is left as it is.
            if buffer is not None and value is not None and buffer.shape == value.shape and _is_writable(buffer):
                buffer.copy_(value)
        for module in self._lazy:
            if hasattr(module, "reset_running_stats") and not any(map(is_lazy, module.buffers())):
                module.reset_running_stats()


def copies(tensors: Tensors) -> Tensors:
    """Clone the tensors. One that several modules share stays shared."""
    clones = {id(tensor): tensor.detach().clone() for tensor in tensors if tensor is not None}
    return [clones.get(id(tensor)) for tensor in tensors]


def _is_writable(buffer: torch.Tensor) -> bool:
    """A constant may be an expanded view, or have been made during validation."""
    return not buffer.is_inference() and (buffer.layout is not torch.strided or 0 not in buffer.stride())
