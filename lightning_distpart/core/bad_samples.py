"""Logging and counting one loader's bad samples, each once over all ranks and epochs.

The readers find them (`workers.tolerance`). The ranks count in the process group's store, and only when a sample is
bad, so no step holds a collective.
"""

from collections import Counter
from collections.abc import Iterable

from lightning_distpart.data.fingerprint import digest_of_text
from lightning_distpart.distributed.store import SharedSet
from lightning_distpart.errors import log
from lightning_distpart.workers.tolerance import BadSample, in_order, too_many

_uses: Counter[str] = Counter()


class BadSampleLog:
    """The bad samples of one loader. It raises once there are more than ``limit``."""

    def __init__(self, limit: int = 0, *, training: bool = False) -> None:
        self._limit = limit
        self._training = training
        self._shared: SharedSet | None = None
        self.met: dict[str, BadSample] = {}
        """Those that this rank has met, by their ids as text."""
        self.of_pass: dict[str, BadSample] = {}

    def share_with_ranks(self, description: object) -> None:
        """All ranks call this for the same loaders in the same order, so they come to the same name for each."""
        if self._shared is None:
            name = digest_of_text((description, self._training))
            _uses[name] += 1
            self._shared = SharedSet(f"bad samples/{name}/{_uses[name]}")

    def add(self, bad: Iterable[BadSample], *, replaced: bool) -> None:
        for one in bad:
            key = repr(one.id)
            self.of_pass[key] = one
            if key in self.met:
                continue
            self.met[key] = one
            number = len(self.met) if self._shared is None else self._shared.add(digest_of_text(one.id), one)
            if number is not None:  # else another rank has logged it
                outcome = "Training takes another in its place" if replaced else "It is left out"
                log.warning(
                    f"Sample {one.id!r} cannot be read ({one.error}). {outcome}. "
                    f"That makes {number}, of max_bad_samples={self._limit}."
                )
        of_all = self.met if self._shared is None else self._shared
        if len(of_all) > self._limit:
            raise too_many(self._limit, in_order(of_all.values()))
