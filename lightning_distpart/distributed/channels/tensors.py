"""Messages through a function that gathers tensors, for a job without a process group, as under XLA."""

from collections.abc import Callable
from datetime import timedelta

import torch

from lightning_distpart.distributed.channels.base import Channel
from lightning_distpart.distributed.timeouts import DEFAULT_TIMEOUT, Timeouts


class TensorChannel(Channel):
    """``all_gather`` takes a tensor on the CPU, and stacks all ranks'. How long it waits is its own affair."""

    can_send = False

    def __init__(self, all_gather: Callable[[torch.Tensor], torch.Tensor], rank: int, size: int) -> None:
        super().__init__(rank, size, Timeouts(DEFAULT_TIMEOUT, DEFAULT_TIMEOUT, DEFAULT_TIMEOUT))
        self._all_gather = all_gather

    def start_bytes(self, message: bytes, room: int, patience: timedelta) -> Callable[[], list[bytes]]:
        # A power of two, because XLA compiles anew for each size. Words, because TPUs have no arithmetic on bytes.
        padded = bytearray(message.ljust(1 << (room - 1).bit_length()))
        with torch.inference_mode(False):
            rows = self._all_gather(torch.frombuffer(padded, dtype=torch.int32)).cpu().numpy()
        return lambda: [row.tobytes() for row in rows.reshape(self.size, -1)]
