"""The count of the samples that an epoch leaves out or repeats, so that neither happens silently.

Plans write to a loader's `Ledger` as they run, and it logs each line once. The audit and `preview` read its counts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lightning_distpart.core.bad_samples import BadSampleLog
from lightning_distpart.distributed.ranks import Placement
from lightning_distpart.errors import log, warn
from lightning_distpart.workers.pool import Note, Shortfall
from lightning_distpart.workers.tolerance import BadSample

SO_FAR = "so far in this epoch"
_ALONE = Placement(rank=0, world_size=1, batch_size=None, global_batch_size=None)


@dataclass
class Ledger:
    """What an epoch has left out or repeated, and the log lines that say so."""

    placement: Placement = field(default=_ALONE, compare=False)
    """Says which rank this is."""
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
        self.unknown_loss = self.uneven = None
        self.shortfalls = {}
        self.dropped = self.repeated = self.empty_batches = 0
        self.bad_samples.of_pass = {}

    def share_lines(self, logged: set[str]) -> None:
        """Say nothing that another ledger with this set has said, as that of a loader that was reloaded."""
        self.logged = logged

    def count(self, *, dropped: int = 0, repeated: int = 0) -> None:
        self.dropped += dropped
        self.repeated += repeated

    def say(self, line: str, *, dropped: int = 0, repeated: int = 0, rank: int | None = None) -> None:
        """Count the samples, and log the line on rank 0 unless it has been logged before.

        With ``rank=0`` this rank logs it, whichever it is.
        """
        self.count(dropped=dropped, repeated=repeated)
        if self._is_due(line, rank):
            log.warning(line)

    def warn(self, line: str, *, dropped: int = 0, loss_is_unknown: bool = False) -> None:
        """Count the samples, and give the line as a warning on rank 0 unless it has been given before."""
        self.count(dropped=dropped)
        if loss_is_unknown:
            self.unknown_loss = line
        if self._is_due(line):
            warn(line)

    def hear(self, notes: Iterable[Note]) -> None:
        """Take what the readers have reported beside their batches."""
        totals = dict(self.shortfalls)
        for note in notes:
            if isinstance(note, BadSample):
                self.bad_samples.add([note], replaced=False)
                continue
            old = totals.get(note.line, note._replace(samples=0, tokens=0))
            totals[note.line] = note._replace(samples=old.samples + note.samples, tokens=old.tokens + note.tokens)
        before = _digits(self.shortfalls)
        self.shortfalls = totals
        if _digits(totals) > before:  # an epoch may never end, so each tenfold count is reported too
            self.report_shortfalls(SO_FAR)

    def report_shortfalls(self, when: str = "in this epoch") -> None:
        """Each rank speaks for itself, since adding the counts up would take a collective."""
        for total in self.shortfalls.values():
            self.say(f"On rank {self.placement.real()[0]}, {total.line.format(**total._asdict())} {when}.", rank=0)

    def _is_due(self, line: str, rank: int | None = None) -> bool:
        if rank is None:
            rank = self.placement.real()[0]
        if rank or line in self.logged:
            return False
        self.logged.add(line)
        return not self.quiet


def _digits(totals: Mapping[str, Shortfall]) -> int:
    return sum(len(str(total.samples)) for total in totals.values())
