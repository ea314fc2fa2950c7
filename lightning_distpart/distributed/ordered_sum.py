"""Adding the gradients of many devices in one order, so that the sum has the same bits on any number of ranks.

An all-reduce adds in an order that depends on the ranks. Here each rank owns a slice of the sum. In each *turn* every
rank has one device's gradients, and sends each slice to its owner, who adds them from the last rank's to the first's.
So if the turns go from the last devices to the first, the order is that of the devices, whoever has computed them.

Only elementwise operations touch the values, and none that fuses two roundings, since a kernel may do that for some
places in a slice and not for others.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_BUCKET_BYTES = 25 * 2**20  # as in DDP
_ALIGNMENT = 16
"""Each gradient begins at a multiple of so many elements. A GPU's kernels depend on the address."""


class _Bucket:
    """Gradients of one type and device, which travel together."""

    spare: Tensor | None = None
    """Room for what is received. To get new memory in each turn would take as long as the exchange."""
    _received: Tensor | None = None
    _work: Any = None

    def __init__(self, parameters: list[Tensor], ranks: int) -> None:
        self.parameters = parameters
        first = parameters[0]
        sizes = [_rounded_up(parameter.numel(), _ALIGNMENT) for parameter in parameters]
        dtype = torch.float32 if first.dtype == torch.float16 else first.dtype  # whose range is too small for a sum
        flat = torch.zeros(_rounded_up(sum(sizes), ranks), dtype=dtype, device=first.device)
        self._views = list(map(_shaped_like, flat[: sum(sizes)].split(sizes), parameters))
        self._slices = flat.view(ranks, -1)
        """One device's gradients, in a row for each owner. At the end they are the sum."""
        self._sum = torch.zeros_like(self._slices[0])

    def send(self, weight: float) -> None:
        """Take the parameters' gradients away, and begin to send them."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.grad is None or not weight:  # a mean of no tokens has NaN for its gradient
                view.zero_()
            elif parameter.grad.is_sparse:
                raise ValueError("Sparse gradients cannot be added in a fixed order. Set bitwise=False.")
            else:
                view.copy_(parameter.grad)
            parameter.grad = None
        if weight != 1:
            self._slices.mul_(weight)
        if len(self._slices) == 1:
            self._received = self._slices
        else:
            self._received = self._room()
            self._work = _start_all_to_all(self._received, self._slices)

    def add_received(self) -> None:
        self._wait()
        if self._received is not None:
            for of_device in reversed(self._received.unbind()):
                self._sum.add_(of_device)
        self._received = None

    def share(self, factor: float) -> None:
        """Begin to send this rank's slice of the sum to all ranks."""
        self.add_received()
        own = self._sum.expand_as(self._slices)
        if len(self._slices) == 1:
            torch.mul(own, factor, out=self._slices)
        else:
            self._work = _start_all_to_all(self._slices, torch.mul(own, factor, out=self._room()))

    def gradients(self) -> list[Tensor]:
        self._wait()
        return [view.to(self.parameters[0].dtype).detach() for view in self._views]

    def clear(self) -> None:
        self.add_received()
        self._sum.zero_()

    def _room(self) -> Tensor:
        if self.spare is None:
            self.spare = torch.empty_like(self._slices)
        return self.spare

    def _wait(self) -> None:
        if self._work is not None:
            self._work.wait()
        self._work = None


class OrderedSum:
    """The sum of these parameters' gradients over the ranks of the job's process group. All ranks use it together.

    A turn is `begin_turn`, a backward pass or none, and `end_turn`. Its gradients travel until the next turn begins.
    """

    _is_empty = True
    _weight = 1.0
    _sent = 0
    """How many buckets this turn has sent. All ranks send them in one order."""

    def __init__(self, parameters: Sequence[Tensor], ranks: int) -> None:
        self.parameters = parameters
        self.used: set[int] = set()
        """The places of the parameters that have had a gradient on this rank."""
        self._places = {parameter: place for place, parameter in enumerate(parameters)}
        self._buckets = [_Bucket(group, ranks) for group in _grouped(parameters)]
        self._missing: list[int] = []
        """For each bucket, the gradients that the backward pass has yet to give. It is empty unless they go at once."""
        self._hooks = ExitStack()
        for number, bucket in enumerate(self._buckets):
            for parameter in bucket.parameters:
                hook = parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, number))
                self._hooks.callback(hook.remove)

    def begin_turn(self, weight: float = 1.0, *, at_once: bool = False) -> None:
        """The turn's gradients count ``weight`` times. With ``at_once`` a bucket leaves as soon as it is complete."""
        for bucket in self._buckets:
            bucket.add_received()
            if not at_once:  # the parameters are about to hold a whole copy
                bucket.spare = None
        self._is_empty = False
        self._weight = weight
        self._sent = 0
        self._missing = [len(bucket.parameters) for bucket in self._buckets] if at_once else []

    def end_turn(self) -> None:
        self._missing = []
        while self._sent < len(self._buckets):
            self._send_next()

    @torch.no_grad()
    def finish(self, factor: float, used: set[int]) -> None:
        """Make the sum, times ``factor``, the gradient of the parameters that any rank has ``used``."""
        for bucket in self._buckets:
            bucket.share(factor)
        for bucket in self._buckets:
            for parameter, gradient in zip(bucket.parameters, bucket.gradients(), strict=True):
                if self._places[parameter] in used:
                    parameter.grad = gradient
        self.clear()

    def clear(self) -> None:
        """Begin a new sum."""
        if not self._is_empty:
            for bucket in self._buckets:
                bucket.clear()
        self._is_empty = True
        self.used = set()

    def drop_gradients(self) -> None:
        """Call it before a backward pass. The last sum lies where the next gradients are to be put."""
        for parameter in self.parameters:
            parameter.grad = None

    def close(self) -> None:
        self._hooks.close()

    def _on_gradient(self, number: int, _: Tensor) -> None:
        if not self._missing:
            return
        if number < self._sent:
            raise RuntimeError(
                "A parameter got a second gradient in one backward pass, after its first had been sent. As for DDP, "
                "checkpoint activations with use_reentrant=False, or give the strategy static_graph=True."
            )
        self._missing[number] -= 1
        while self._sent < len(self._buckets) and self._missing[self._sent] <= 0:
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        bucket = self._buckets[self._sent]
        self.used.update(self._places[one] for one in bucket.parameters if one.grad is not None)
        bucket.send(self._weight)
        self._sent += 1


def _grouped(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the buckets' parameters, the model's last ones first, because their gradients come first."""
    groups: list[list[Tensor]] = []
    unfilled: dict[object, tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        kind = parameter.dtype, parameter.device
        group, size = unfilled.pop(kind, ([], 0))
        if not group:
            groups.append(group)
        group.append(parameter)
        size += parameter.numel() * parameter.element_size()
        if size < _BUCKET_BYTES:
            unfilled[kind] = group, size
    return groups


def _shaped_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """A fused optimiser needs a gradient that is laid out as its parameter is, such as with the channels last."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def _start_all_to_all(received: Tensor, sent: Tensor) -> Any:
    # As bytes, because not every backend has every type.
    return dist.all_to_all_single(received.view(torch.uint8), sent.view(torch.uint8), async_op=True)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
