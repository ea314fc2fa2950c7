"""Giving each virtual device the buffers that it would have, such as BatchNorm's running statistics."""

from typing import Any

from lightning_distpart.trainer.buffers import Buffers, copies
from lightning_distpart.trainer.hooks.run import Feature
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import ddp_of
from lightning_distpart.trainer.internals.turns import broadcast_from_first


class DeviceBuffers(Feature):
    """Every device begins a step with the buffers of device 0, so what lasts is what that one has seen."""

    order = Order.VIRTUAL

    def on_step_start(self) -> None:
        self._take_first_devices()
        self._at_step_start = copies(self._buffers.present())

    def on_turn_end(self) -> None:
        self._buffers.restore(self._at_step_start)

    def _take_first_devices(self, *_: Any) -> None:
        self._buffers = Buffers(self.model)
        ddp = ddp_of(self.trainer)
        if ddp and ddp.broadcast_buffers:
            named = zip(self._buffers.keys(), self._buffers.present(), strict=True)
            if shared := {id(buffer): buffer for name, buffer in named if name not in ddp.parameters_to_ignore}:
                broadcast_from_first(ddp, list(shared.values()))

    on_validation_start = _take_first_devices
