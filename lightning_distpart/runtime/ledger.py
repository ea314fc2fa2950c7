"""Nothing is dropped or repeated silently."""

import logging
import warnings
from dataclasses import dataclass, field

from lightning_distpart.errors import PartitionWarning

log = logging.getLogger("lightning_distpart")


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

    def start_epoch(self) -> None:
        self.unknown_loss = None
        self.dropped = self.repeated = 0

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

    def _is_due(self, line: str, rank: int) -> bool:
        if rank or line in self.logged:
            return False
        self.logged.add(line)
        return not self.quiet
