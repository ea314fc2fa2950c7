"""The ``logging`` check: whether the ranks sync their logged values under the same names, in the same order."""

from collections.abc import Callable
from typing import Any

from lightning_distpart.audit.idsets import checksum_of
from lightning_distpart.audit.results import Verdict, failed
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.logged import name_if_synced_now, names_synced_at_the_end


class LoggedNames(Feature):
    """Notes each synced name without a collective, and compares the ranks where all are sure to come."""

    order = Order.AUDIT
    ranks_may_be_idle = False
    """Whether some ranks skip the ends of evaluation passes."""
    loaders_may_be_empty = False
    """Whether a rank may pass over one of several evaluation loaders, unknown to the others."""

    def __init__(self, run: Run, report: Callable[[Verdict], None]) -> None:
        super().__init__(run)
        self._report = report
        self._names: dict[str, None] = {}
        """Those since the last comparison, in the order of their first use."""
        self._checksum = 0

    def compare(self) -> None:
        """All ranks call it together."""
        (first_checksum, first), *others = self.team.gather((self._checksum, list(self._names)))
        self._names = {}
        self._checksum = 0
        for rank, (checksum, names) in enumerate(others, 1):
            if checksum != first_checksum:
                return self._report(
                    failed(
                        "The ranks sync logged values under different names, in different orders, or not equally "
                        f"often: rank 0 logs {first} where rank {rank} logs {names}. Lightning pairs them by their "
                        "order, so it would average unrelated values, or hang.\nLog the same names in the same order "
                        "on every rank, or pass sync_dist=False for a value that is one rank's."
                    )
                )

    def _add(self, name: str) -> None:
        self._names[name] = None
        self._checksum = checksum_of(name, self._checksum)

    def _compare_pass(self) -> None:
        """Compare those too that will be synced when the pass ends."""
        if self.trainer.predicting or (self.ranks_may_be_idle and not self.trainer.training):
            return
        for name in names_synced_at_the_end(self.trainer):
            self._add(name)
        self.compare()

    def around_log(self, update: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
        if (name := name_if_synced_now(self.trainer, key)) is not None:
            self._add(name)
        update(key, *args, **kwargs)

    def around_steps_end(self, end: Callable[[], None]) -> None:
        if self.trainer.training or not self.loaders_may_be_empty:
            self._compare_pass()
        end()

    def around_pass_end(self, sync: Callable[[], None]) -> None:
        self._compare_pass()
        sync()
