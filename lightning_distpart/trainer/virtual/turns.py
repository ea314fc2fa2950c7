"""Taking the batches of several virtual devices in what Lightning sees as one step.

With R ranks, rank r stands for the devices r, r + R, r + 2R and so on. It gives each a *turn*, the last device first.
The others' turns are taken here, before Lightning touches the step's batch. Lightning itself then takes that of device
r, so the rank looks to it just like that device. If R does not divide the devices, some ranks begin with an idle turn.

Each turn passes through the features' ``around_optimization``, the innermost of which is in `gradients`.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from lightning.pytorch.utilities import rank_zero_only
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_distpart.loading.loader import Pass
from lightning_distpart.trainer.hooks.reads import Reads
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import CHECKPOINT_BARRIER, current_hook
from lightning_distpart.trainer.internals.turns import counted_as_ready, optimize, start_batch, transferred
from lightning_distpart.trainer.skipping.run import SkippingRun


@dataclass(frozen=True)
class _Step:
    """A batch for each of a rank's devices. Lightning passes it on unopened."""

    batches: list[Any]


@dataclass(frozen=True)
class _InSteps:
    """Is iterated in place of a loader that gives the devices' batches one after another."""

    loader: Any
    turns: int

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[_Step]:
        batches = iter(self.loader)
        return Pass(map(_Step, iter(lambda: list(islice(batches, self.turns)), [])))


class Turns(Feature):
    """Tells the other features ``on_step_start``, and ``on_turn_end`` after each of the other devices."""

    order = Order.TURNS
    is_in_forward = False
    """Whether a device is between its batch's transfer and the end of its ``training_step``."""
    _awaits_batch = _owes_idle_turn = _has_evaluated = _has_ended_epoch = False

    def __init__(self, run: Run, devices: range) -> None:
        super().__init__(run)
        self.devices = devices
        """Those that this rank stands for."""
        self.stands_in = devices.stop > devices.step
        """Whether any rank stands for several."""
        self.is_uneven = devices.stop % devices.step > 0
        self._has_idle_turn = len(devices) * devices.step < devices.stop
        if self.is_uneven:
            run.watch_metrics()

    @property
    def is_idle(self) -> bool:
        return self.run.turn == len(self.devices)

    def on_loaders_ready(self, reads: Reads) -> None:
        if self.stands_in and self.stage == "train":
            reads.in_steps = partial(_InSteps, turns=len(self.devices))

    def around_training_batch(self, advance: Callable[..., None], *args: Any) -> None:
        self._awaits_batch = True
        try:
            advance(*args)
        finally:
            self._awaits_batch = self.is_in_forward = False
            self.run.turn = None

    def around_convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if not self._awaits_batch:
            return convert(batch)
        self._awaits_batch = self._has_evaluated = self._has_ended_epoch = False
        self._owes_idle_turn = self._has_idle_turn
        self.run.tell("on_step_start")
        for turn in reversed(range(1, len(self.devices))):
            self._take_turn(turn, convert, _batch_of_turn(batch, turn))
        self.run.turn = 0
        self.is_in_forward = True
        return convert(_batch_of_turn(batch, 0) if self.stands_in else batch)

    def _take_turn(self, turn: int, convert: Callable[[Any], Any], batch: Any) -> None:
        trainer = self.trainer
        self.run.turn = turn
        self.is_in_forward = True
        with ExitStack() as stack:
            # Loggers then keep quiet, as they would on that device.
            place = vars(rank_zero_only)
            stack.callback(place.update, rank=place["rank"])
            place["rank"] = self.devices[turn]
            batch = transferred(trainer, convert(batch))
            stack.enter_context(counted_as_ready(trainer))
            self._require_batch(batch)
            if batch is not None and start_batch(trainer, batch) == -1:
                self._has_ended_epoch = True
            else:
                optimize(trainer, batch)
        self.run.tell("on_turn_end")

    def around_batch_start(self, start: Callable[..., None], batch: Any, *args: Any, **kwargs: Any) -> None:
        if self.run.turn is not None:
            self._require_batch(batch)
        start(batch, *args, **kwargs)

    def around_optimization(self, run: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Any) -> Any:
        if self._has_ended_epoch:
            raise RuntimeError(
                "on_train_batch_start returned -1 for only some virtual devices. Decide by the step alone."
            )
        turn = self.run.turn
        if self._owes_idle_turn:  # only now, because on_train_batch_start may have frozen or thawed parameters
            self._owes_idle_turn = False
            self.run.turn = len(self.devices)
            run(optimizer, batch_idx, OrderedDict())
            self.run.turn = turn
        outputs = run(optimizer, batch_idx, kwargs)
        self.is_in_forward = False
        self.run.turn = turn or None
        return outputs

    def around_training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.stands_in and self._has_evaluated:
            raise RuntimeError(
                "The optimiser evaluates a step several times, which repeats the batch of only one virtual device. "
                f"Use {self.devices.stop} devices, or leave virtual_devices out."
            )
        self._has_evaluated = not self.run.turn
        self.run.turn = self.run.turn or 0
        self.is_in_forward = True
        try:
            output = step(*args, **kwargs)
        finally:
            self.is_in_forward = False
        if output is None and self.stands_in:
            self._refuse_skip("training_step returned None")
        return output

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.run.turn = None

    def around_reduce(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A checkpoint may be saved at any moment, as on a signal, but not in each turn if the ranks have unequal ones.
        may_save = not (self.is_uneven and current_hook(self.trainer) == "on_train_batch_start")
        if self.stands_in and self.is_in_forward and not (may_save and _is_checkpoint_barrier(*args)):
            self._refuse_collective()
        return collective(*args, **kwargs)

    around_all_gather = around_broadcast = around_barrier = around_reduce

    def on_sync(self) -> None:
        if self.is_uneven and self.is_in_forward:
            self._refuse_collective()

    def _refuse_collective(self) -> NoReturn:
        devices = self.devices
        raise RuntimeError(
            f"{current_hook(self.trainer) or 'A transfer hook'} uses a collective, such as all_gather, a metric's "
            f"compute() or trainer.log_dir. It would meet the batches of the {devices.step} real devices, not those of "
            f"virtual_devices={devices.stop}. Move it to on_train_batch_end. If the loss needs it, give "
            f"global_batch_size without virtual_devices, or use {devices.stop} devices."
        )

    def _require_batch(self, batch: Any) -> None:
        if batch is None and self.stands_in and not self.run.find(SkippingRun):
            self._refuse_skip("The train loader gave None")

    def _refuse_skip(self, fact: str) -> NoReturn:
        message = (
            f"{fact} for virtual device {self.devices[self.run.turn or 0]} in step {self.trainer.global_step}, and a "
            "device cannot leave a step alone. Add SkipBadSteps() to the Trainer's callbacks, and all skip it together."
        )
        self.refuse_for_all(RuntimeError(message))


def _is_checkpoint_barrier(name: object = None, *_: object) -> bool:
    return isinstance(name, str) and name == CHECKPOINT_BARRIER


def _batch_of_turn(step: Any, turn: int) -> Any:
    """``step`` has a `_Step` for each training loader, or None for one that has run out."""
    of_loaders, shape = tree_flatten(step)
    return tree_unflatten([one and one.batches[turn] for one in of_loaders], shape)
