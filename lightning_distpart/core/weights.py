"""Weights that are assigned during a run, as for hard-example mining.

An assignment only waits. The schedule puts it in force when an epoch begins, and a checkpoint holds both. The source's
identity stays that of its constructor's weights, so the program that began a run can also resume it.
"""

import base64
import copy
from abc import abstractmethod
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from lightning_distpart.core.source import Source
from lightning_distpart.core.state import damaged, read_field
from lightning_distpart.data.fingerprint import digest_of_text
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import ResumeError
from lightning_distpart.order.keys import Floats

Assigned = tuple[str | None, str | None]
"""The values in force and those that wait. They are kept as base64, which is exact, compact and fits into JSON."""


class Reweightable(Source):
    """A source with a property to which new weights can be assigned."""

    _KEPT: tuple[str, ...] = ("_assigned",)
    _in_force: str | None = None
    _waiting: str | None = None
    _has_run = False

    @abstractmethod
    def _use(self, values: Floats | None) -> None:
        """Draw by these values from now on, or with None by the constructor's."""

    def _for_epoch(self, values: Floats, epoch: int) -> Floats:
        """Return what to put in force, when these values are taken up before the epoch."""
        return values

    def _arguments_digest(self) -> str:
        """Saved values are of no use to a source that was made with other arguments."""
        return digest_of_text(self._identity())

    def _reweightable(self) -> dict[str, "Reweightable"]:
        return {"": self}

    def _assign(self, values: Floats) -> None:
        self._waiting = _encoded(values)

    def _latest(self) -> Floats | None:
        """Return the values that were assigned last. They are read-only, so that a change in place raises."""
        return _decoded(self._waiting or self._in_force)

    @property
    def _assigned(self) -> Assigned:
        return self._in_force, self._waiting

    @_assigned.setter
    def _assigned(self, assigned: Assigned) -> None:
        if assigned[0] != self._in_force:
            self._use(_decoded(assigned[0]))
        self._in_force, self._waiting = assigned

    def _take_up(self, epoch: int) -> None:
        self._has_run = True
        if (values := _decoded(self._waiting)) is not None:
            self._assigned = _encoded(self._for_epoch(values, epoch)), None

    def _for_peek(self) -> Source:
        source = copy.copy(self)
        source._take_up(0)
        return source


def as_made(source: Source) -> Source:
    """Return the source without any weights that have been assigned to it."""
    if isinstance(source, Reweightable):
        source = copy.copy(source)
        source._assigned = None, None
    return source


def take_up_weights(source: Source, epoch: int, team: Team, *, all_are_here: bool) -> bool:
    """Put the waiting weights in force. Return whether any order of samples has changed.

    A loop of the user's own may read an indexed source on one rank alone. So unless ``all_are_here``, the ranks compare
    only if this one has new weights.
    """
    sources = source._reweightable()
    waiting = {f"the digest{path}": digest_of_text(one._waiting) for path, one in sources.items() if one._waiting}
    if waiting or (all_are_here and sources):
        remedy = "Assign the same values on every rank. Gather or sum what they follow from first, as with all_gather."
        team.require_agreement(f"the weights for epoch {epoch}", waiting, remedy)
    reorders = any(one._waiting and one._facts().indexed for one in sources.values())
    for one in sources.values():
        one._take_up(epoch)
    return reorders


def saved_weights(source: Source) -> dict[str, object]:
    return {
        path: {"of": one._arguments_digest(), "in force": one._in_force, "waiting": one._waiting}
        for path, one in source._reweightable().items()
        if any(one._assigned)
    }


def restore_weights(source: Source, saved: Mapping[str, object]) -> None:
    for path, one in source._reweightable().items():
        assigned: Assigned = None, None
        if path in saved and read_field(saved[path], "of", str) == one._arguments_digest():
            assigned = read_field(saved[path], "in force", object), read_field(saved[path], "waiting", object)
        if not one._has_run and one._waiting not in (None, *assigned):
            raise ResumeError(
                f"{one!r} was assigned new weights before the resume, which would put the saved ones in their place. "
                "Give a run's first weights to the constructor. Assign others in training, as in on_train_epoch_end."
            )
        try:
            one._assigned = assigned
        except (TypeError, ValueError):
            raise damaged("its weights cannot be read") from None
        one._has_run = True


def _encoded(values: Floats) -> str:
    return base64.b64encode(values.astype("<f8").tobytes()).decode()


@lru_cache(maxsize=1)  # a loop of the user's may read the weights again and again
def _decoded(text: str | None) -> Floats | None:
    return None if text is None else np.frombuffer(base64.b64decode(text), "<f8")
