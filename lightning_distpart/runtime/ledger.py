"""Nothing is dropped or repeated silently."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.runtime.bad_samples import BadSampleLog
from lightning_distpart.runtime.pool import Note, Shortfall
from lightning_distpart.runtime.tolerance import BadSample

log = logging.getLogger("lightning_distpart")
SO_FAR = "so far in this epoch"


@dataclass
class Ledger:
    """What an epoch has left out or repeated, and the log lines that say so."""

    dropped: int = 0
    repeated: int = 0
    logged: set[str] = field(default_factory=set)
    quiet: bool = False
    """Whether the lines are only kept."""
    unknown_loss: str | None = None
    """What was left out beyond ``dropped``, where its size is not known."""
    uneven: str | None = None
    """Why the ranks are about to take different numbers of steps, where that shows only near the end."""
    shortfalls: Mapping[str, Shortfall] = field(default_factory=dict)
    """This rank's alone, by their lines."""
    bad_samples: BadSampleLog = field(default_factory=BadSampleLog, compare=False)
    empty_batches: int = 0
    """This rank's evaluation batches that were skipped, because no sample in them could be read."""

    def start_epoch(self) -> None:
        self.unknown_loss, self.uneven, self.shortfalls = None, None, {}
        self.dropped = self.repeated = self.empty_batches = 0
        self.bad_samples.of_pass = {}

    def share_lines(self, logged: set[str]) -> None:
        """Say nothing that another ledger with this set has said, as that of a loader that was reloaded."""
        self.logged = logged

    def count(self, *, dropped: int = 0, repeated: int = 0) -> None:
        self.dropped += dropped
        self.repeated += repeated

    def say(self, line: str, *, rank: int, dropped: int = 0, repeated: int = 0) -> None:
        self.count(dropped=dropped, repeated=repeated)
        if self._is_due(line, rank):
            log.warning(line)

    def warn(self, line: str, *, rank: int, dropped: int, loss_is_unknown: bool = False) -> None:
        self.count(dropped=dropped)
        if loss_is_unknown:
            self.unknown_loss = line
        if self._is_due(line, rank):
            warnings.warn(line, PartitionWarning, stacklevel=2)

    def hear(self, notes: Iterable[Note], *, rank: int) -> None:
        totals = dict(self.shortfalls)
        for note in notes:
            if isinstance(note, BadSample):
                self.bad_samples.add([note], replaced=False)
                continue
            old = totals.get(note.line, note._replace(samples=0, tokens=0))
            totals[note.line] = note._replace(samples=old.samples + note.samples, tokens=old.tokens + note.tokens)
        before, self.shortfalls = _digits(self.shortfalls), totals
        if _digits(totals) > before:  # an epoch may never end, so each tenfold count is reported too
            self.report_shortfalls(rank=rank, when=SO_FAR)

    def report_shortfalls(self, *, rank: int, when: str = "in this epoch") -> None:
        """Each rank speaks for itself, since adding the counts up would take a collective."""
        for total in self.shortfalls.values():
            self.say(f"On rank {rank}, {total.line.format(**total._asdict())} {when}.", rank=0)

    def _is_due(self, line: str, rank: int) -> bool:
        if rank or line in self.logged:
            return False
        self.logged.add(line)
        return not self.quiet


def _digits(totals: Mapping[str, Shortfall]) -> int:
    return sum(len(str(total.samples)) for total in totals.values())
