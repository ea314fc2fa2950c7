"""Refusing a batch or a loss of None on only some ranks, which would leave the others waiting for gradients.

A healthy step does nothing for it. A rank that has None says so in the process group's store. Either all the others
say the same, or a thread on one that has gone on with a real batch answers that the run must end.
"""

import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ledger import log
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.skipping.callback import SkipBadSteps

_POLL_SECONDS = 0.5
_SECONDS_TO_BE_HEARD = 5.0
_REMEDY = "Add SkipBadSteps() to the Trainer's callbacks, and all ranks skip such a step together."
_watched: "weakref.WeakSet[Trainer]" = weakref.WeakSet()


def refuse_lone_skips(trainer: Trainer, patches: Patches) -> None:
    """Watch the Trainer's fit, unless something else does, or `SkipBadSteps` is there."""
    internals.wrap_fit(patches, trainer, partial(_fit, trainer))


def _fit(trainer: Trainer, fit: Callable[[], None]) -> None:
    skips = any(isinstance(callback, SkipBadSteps) for callback in internals.callbacks_of(trainer))
    if skips or trainer in _watched or not Team(trainer.world_size).has_store:
        fit()
        return
    watch = _Watch(trainer)
    _watched.add(trainer)
    try:
        fit()
    except Exception as error:
        if watch.refusal is None:
            raise
        Team(trainer.world_size).hang_up()
        if isinstance(error, _Refused):
            raise RuntimeError(watch.refusal) from None
        raise RuntimeError(watch.refusal) from error
    finally:
        _watched.discard(trainer)
        watch.stop()


class _Refused(Exception):
    """Ends the fit of a rank that has heard the refusal."""


class _Watch:
    """All ranks make it together. An occasion is a batch that some rank lacks; they are numbered from 0."""

    def __init__(self, trainer: Trainer) -> None:
        self.refusal: str | None = None
        self._trainer, self._ranks = trainer, trainer.world_size
        self._timeout = internals.seconds_to_wait(trainer)
        name = Team(self._ranks).gather(uuid.uuid4().hex)[0]
        self._store = dist.PrefixStore(f"lightning_distpart/none/{name}", internals.default_store())
        self._batches = 0
        self._place = 0, 0
        """The next occasion, and the number of the last real batch. One value, because the thread reads both."""
        self._patches, self._stopped = Patches(), threading.Event()
        internals.on_training_batch(self._patches, trainer, self._start_batch)
        if trainer.lightning_module.automatic_optimization:
            self._patches.wrap(trainer.strategy, "training_step", self._require_loss)
        self._thread = threading.Thread(target=self._listen, name="lightning_distpart None watch", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._patches.undo()
        self._stopped.set()
        self._thread.join(_SECONDS_TO_BE_HEARD)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker may be sent the whole Trainer."""
        return {}

    def _start_batch(self, batch: Any) -> None:
        if self.refusal is not None:
            raise _Refused
        self._batches += 1
        occasion, last_real = self._place
        if batch is not None:
            self._place = occasion, self._batches
            return
        self._wait_until_all_lack_it(occasion)
        self._place = occasion + 1, last_real

    def _require_loss(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (output := step(*args, **kwargs)) is None:
            fault = "Skipping the `training_step` by returning None in distributed training is not supported"
            self._store.compare_set("refusal", "", f"{fault} by Lightning, and it did so {self._where()}. {_REMEDY}")
            self._end_with_the_others()
        return output

    def _wait_until_all_lack_it(self, occasion: int) -> None:
        fault = f"The train loader gave None {self._where()}"
        first = self._store.compare_set(f"{occasion}/first", "", f"{self._batches} {fault}").decode()
        if int(first.partition(" ")[0]) != self._batches:
            self._refuse(first)
        else:
            self._store.add(f"{occasion}/ranks", 1)
        if not _wait_for(partial(self._is_settled, occasion), self._timeout):
            raise RuntimeError(f"{fault}, and some other rank has not come to that batch in {self._timeout:g} s.")
        if self._store.add(f"{occasion}/ranks", 0) < self._ranks:
            self._end_with_the_others()

    def _is_settled(self, occasion: int) -> bool:
        return self._store.add(f"{occasion}/ranks", 0) == self._ranks or self._store.check(["refusal"])

    def _where(self) -> str:
        trainer = self._trainer
        batch = internals.training_batch_index(trainer)
        return f"on rank {trainer.global_rank}, in batch {batch} of epoch {trainer.current_epoch}"

    def _refuse(self, announcement: str) -> None:
        fault = f"{announcement.partition(' ')[2]}, but not on all ranks, so the others would wait for ever."
        self._store.compare_set("refusal", "", f"{fault} {_REMEDY} Or have collate_fn always return a batch.")

    def _end_with_the_others(self) -> None:
        """The store ends with rank 0's process, so first let every rank read why the run ends."""
        self.refusal = self._store.get("refusal").decode()
        with suppress(RuntimeError):
            _wait_for(lambda: self._store.add("heard", 0) == self._ranks, _SECONDS_TO_BE_HEARD)
        raise _Refused

    def _listen(self) -> None:
        with suppress(RuntimeError):  # the store has gone with rank 0, and the main thread will meet that too
            while not self._stopped.wait(_POLL_SECONDS):
                occasion, last_real = self._place
                if self._store.check([key := f"{occasion}/first"]):
                    first = self._store.get(key).decode()
                    if int(first.partition(" ")[0]) <= last_real:
                        self._refuse(first)
                if self._store.check(["refusal"]):
                    self.refusal = self._store.get("refusal").decode()
                    if self._trainer.is_global_zero:  # under NCCL, the launcher may end it before it can raise
                        log.error(self.refusal)
                    self._store.add("heard", 1)
                    return


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.0005
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return True
