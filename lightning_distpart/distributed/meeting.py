"""Choosing a point at which all ranks stop, when any one of them wants to, at no cost until one does.

A rank cannot wait where it hears of the wish, because another may be ahead, and need it for that step's gradients. So
each goes on, and writes every point that it passes into a list in the store. Once all ranks are in that list, they stop
at the first point after those that were written until then. None can have passed it unawares.
"""

import json

from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.store import connect
from lightning_distpart.distributed.watchdog import QUESTIONS, team_progress


class Meeting:
    """All ranks make it together, while a `Watch` runs. They must pass the same points, in rising order."""

    _questions = 0
    _has_heard = False

    def __init__(self, team: Team) -> None:
        self._team = team
        self._key = team.fresh_name()

    def is_at(self, point: tuple[int, ...], *, wanted: bool) -> bool:
        """Return whether all ranks stop at this point. ``wanted`` says that this rank wishes to stop soon."""
        if self._team.is_alone:
            return wanted
        if team_progress.questions != self._questions:  # the watchdog looks at that counter anyway
            self._questions = team_progress.questions
            self._has_heard = connect().check([self._key])
        if not (wanted or self._has_heard):
            return False
        store = connect()
        store.append(self._key, json.dumps([self._team.rank, point]) + "\n")
        if not self._has_heard:
            store.add(QUESTIONS, 1)
        self._has_heard = True
        latest: dict[int, list[int]] = {}
        for rank, theirs in map(json.loads, store.get(self._key).splitlines()):
            if len(latest) < self._team.size:
                latest[rank] = theirs
        if len(latest) < self._team.size or list(point) <= max(latest.values()):
            return False
        self._key += "+"
        self._has_heard = False
        return True
