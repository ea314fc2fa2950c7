"""Nothing is dropped or repeated silently."""

import logging
from dataclasses import dataclass, field

log = logging.getLogger("lightning_distpart")


@dataclass
class Ledger:
    """What an epoch has left out or repeated, and the log lines that say so."""

    dropped: int = 0
    repeated: int = 0
    logged: set[str] = field(default_factory=set)
    quiet: bool = False
    """Whether the lines are only kept."""

    def start_epoch(self) -> None:
        self.dropped = self.repeated = 0

    def share_lines(self, logged: set[str]) -> None:
        """Say nothing that another ledger with this set has said, as that of a loader that was reloaded."""
        self.logged = logged

    def count(self, *, dropped: int = 0, repeated: int = 0) -> None:
        self.dropped += dropped
        self.repeated += repeated

    def say(self, line: str, *, rank: int, dropped: int = 0, repeated: int = 0) -> None:
        self.count(dropped=dropped, repeated=repeated)
        if rank == 0 and line not in self.logged:
            self.logged.add(line)
            if not self.quiet:
                log.warning(line)
