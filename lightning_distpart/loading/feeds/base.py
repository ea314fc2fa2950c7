"""What all feeds have in common."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.workers import Pool


@dataclass(frozen=True)
class Setting:
    """How a source is to be read. Readers get a copy."""

    layout: Layout
    seed: int
    training: bool
    drop_last: bool
    lanes: int
    endless: bool
    """Whether a pass that ends is followed at once by the next."""
    key: Hashable = None
    """Of the source's job in the pool."""


class Services(NamedTuple):
    pool: Pool
    team: Team
    ledger: Ledger


class Step(NamedTuple):
    batch: Any
    ids: Sequence[Any]
    location: Mapping[str, Any]
    """Where all ranks are after this step."""


class Feed(Protocol):
    def prefetch(self) -> None:
        """Ask the workers for one more step."""

    def take(self) -> Step | None:
        """Return the next step, or None at the end. All ranks call it together, and get the same outcome."""


class LazyLocation(Mapping[str, Any]):
    """A location that is worked out only if a checkpoint asks for it."""

    def __init__(self, describe: Callable[[], dict[str, Any]]) -> None:
        self._describe = describe

    @cached_property
    def _values(self) -> dict[str, Any]:
        return self._describe()

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._values,)
