"""One rank's way through a source.

A source makes a `Plan` for a `Context`, which holds the layout and the loader's options. The plan cuts an epoch into
steps and reads them. It keeps no position: `core.schedule` does that. Most plans read through a feed (`core.feeds`).
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.source import Facts, Identity, Source, TaskName
from lightning_distpart.core.state import START, Cursor, Location, SavedState
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.distributed.ranks import Placement
from lightning_distpart.order.steps import Layout, Padding
from lightning_distpart.workers.processes import LoadOptions, Workers

Batch = Any
"""Whatever the user's ``collate_fn`` gives."""
TaskTail = Literal["dropped", "kept"]
# When one of these changes, a place among indexed samples or batches means nothing any more.
_SHAPES = {"source", "method", "lengths", "max_tokens", "max_length", "split", "keys", "per_group"}


@dataclass(frozen=True)
class Context:
    """All that a source needs to know to make its plan."""

    placement: Placement
    seed: int
    training: bool
    drop_last: bool
    workers: int
    frozen: bool = False
    """Whether every epoch has the first one's order, as ``overfit_batches`` asks."""
    task: TaskName | None = None
    """Its name, if the source is part of a mixture."""
    task_tail: TaskTail | None = None
    """For a task that was a DataLoader: what that does with the samples that do not fill a last batch."""
    in_shared_batches: bool = False
    """Whether the task's samples are mixed with other tasks' in a batch."""
    streamed_tasks: int = 1
    """How many of the mixture's tasks are streams. They share the limit on open shards."""
    pads: Padding = Padding.NONE
    may_be_empty: bool = False
    """Whether an epoch in which a stream gives no batch is skipped, as under plain DDP, and not refused."""
    idle_ranks: bool = False
    """Whether a rank may go without any batch, as in prediction. The loader then has no length, on any rank."""
    peek: bool = False
    """Whether the pass is only a look at the data, which must disturb nothing."""
    team: Team | None = None
    """The ranks to agree with, where they are not those of the process group."""
    max_bad_samples: int = 0
    task_steps: tuple[float, ...] | None = None
    """For a mixture's evaluation under a limit: after how many steps it leaves each task."""

    @property
    def as_ddp(self) -> bool:
        """Whether it follows the Strategy's present rules, by which evaluation takes every R-th sample."""
        return self.pads == Padding.EQUAL


@dataclass(frozen=True)
class Runtime:
    """What a plan uses during one pass."""

    options: LoadOptions
    workers: Workers
    ledger: Ledger
    epoch_was_set: bool = False
    """Whether the user or a framework has chosen the epoch."""


@dataclass(frozen=True)
class SavedData:
    """The data that a location was saved for."""

    same_seed: bool
    identity: Identity
    shards: Mapping[str, object]
    """As `Source._shard_lists` gave them."""
    same_folders: bool = False
    """Whether the shards cannot have been moved, because this very process has listed them."""

    def changed_in(self, identity: Identity) -> list[str]:
        return [name for name in {**self.identity, **identity} if self.identity.get(name) != identity.get(name)]

    def of(self, task: str) -> "SavedData":
        """Return the part that is about one task. A mixture names its tasks' facts as in "task: size"."""
        identity = {}
        for name, value in self.identity.items():
            owner, colon, fact = name.rpartition(": ")
            if colon and owner == task:
                identity[fact] = value
        return SavedData(self.same_seed, identity, {"": self.shards.get(task)}, self.same_folders)


class Adapted(NamedTuple):
    """A saved location, made to fit the present data."""

    location: Location | None
    """None if it has lost its meaning."""
    exact: bool = False
    """Whether going on from it repeats and misses nothing."""
    restarted: tuple[str, ...] = ()
    """The tasks whose places have lost their meaning."""


class Plan(ABC):
    """Cuts a source into one rank's steps, and reads them. It keeps no position: each method is given a cursor.

    The layout is looked up at each use, so that a loader made before the launch finds its rank after it.
    """

    random_access = False
    """Whether any step can be worked out by itself, so that reading ahead does no harm."""

    def __init__(self, source: Source, context: Context) -> None:
        facts = source._facts()
        self.source = source
        self.context = context
        self.own_batches = facts.own_batches
        placement = replace(context.placement, unit=facts.unit)
        self._placement = replace(placement, batch_size=1, global_batch_size=None) if self.own_batches else placement

    def length(self) -> int | None:
        """Return a whole epoch's steps, if they are known. Data that cannot fill one step is refused here."""
        return self.steps_left(START)

    @abstractmethod
    def steps_left(self, cursor: Cursor) -> int | None:
        """Return the epoch's steps after the cursor, if they are known. A damaged cursor is refused here."""

    @abstractmethod
    def steps_taken(self, cursor: Cursor) -> int:
        """Return the epoch's steps before the cursor."""

    @abstractmethod
    def at_end(self, cursor: Cursor) -> Cursor:
        """Return the end of the cursor's epoch."""

    @abstractmethod
    def is_end(self, cursor: Cursor) -> bool:
        """Whether the cursor's epoch has no step left."""

    @abstractmethod
    def why_uneven(self) -> str | None:
        """Return why ranks may take different numbers of evaluation steps, and the remedy, ending in "or sync"."""

    @abstractmethod
    def run(self, start: Cursor, runtime: Runtime) -> Iterator[tuple[Batch, Sequence[Any], Cursor]]:
        """Yield the rest of an epoch: each batch, its samples' ids, and the cursor after it.

        With virtual devices a step has several batches, and only its last moves the cursor.
        """

    def layout(self) -> Layout:
        return self._placement.layout()

    @property
    def world_size(self) -> int:
        """The number of ranks that share the data. With virtual devices, those are counted."""
        return self.layout().world_size

    @property
    def facts(self) -> Facts:
        """The source's, as they are now. `prepare` may add to them."""
        return self.source._facts()

    def team(self) -> Team:
        return self.context.team or Team(self._placement.real()[1])

    @property
    def is_virtual(self) -> bool:
        """Whether the batches must be the same on any number of real devices and workers."""
        return self._placement.virtual_devices is not None and not self._placement.stands_for_real

    def devices(self) -> range:
        """Return the virtual ranks whose batches make up one step here. `layout` is that of the first."""
        return self._placement.devices()

    def device_plans(self) -> list[Any]:
        """Return a plan of this kind for each of those, as a real rank would have it."""
        if len(devices := self.devices()) == 1:
            return [self]
        placements = (self.context.placement.of_device(device) for device in devices)
        return [self.source._plan(replace(self.context, placement=placement)) for placement in placements]

    def check(self) -> None:
        """Refuse what can be refused when the loader is made, without the other ranks."""
        self.layout()
        if not self.facts.is_uncounted:
            self.length()

    def prepare(self) -> None:
        """Do the work with the other ranks that the source's size or identity depends on, unless it is done."""

    @property
    def runs_on(self) -> bool:
        """Whether an epoch goes on in the data where the last one stopped."""
        return self.context.training and self.context.task is not None

    def is_endless(self) -> bool:
        """Whether an epoch never ends."""
        return self.runs_on and self.length() is None

    def leaves_ranks_idle(self, size: int) -> bool:
        """Whether so few samples or batches are put up with. Lightning refuses a length of 0 on only some ranks."""
        return self.context.idle_ranks and size < self.world_size

    def repeats_ids(self) -> bool:
        """Whether an epoch may hold one id several times."""
        return self.runs_on or self.facts.repeats

    def first_pass(self, cursor: Cursor) -> int:
        """Return the number of the pass over the data that an epoch begins with, when nothing is carried over."""
        return cursor.epoch if self.context.training and not self.context.frozen else 0

    def description(self) -> dict[str, object]:
        """Return what all ranks must have in common."""
        return {
            **self.source._agreement(),
            "seed": self.context.seed,
            "batch size": self.layout().batch_size,
            "virtual_devices": self._placement.virtual_devices,
            "drop_last": self.context.drop_last and self.context.training,
            "max_bad_samples": self.context.max_bad_samples,
        }

    def migrated(self, saved: SavedState) -> SavedState:
        """Return a saved state in terms of the present data, as far as that differs without having changed."""
        return saved

    def shard_changes(self, saved: SavedData) -> list[str]:
        """Say how the shards differ from the saved ones."""
        return []

    def adapt(self, location: Location, saved: SavedData, *, strict: bool) -> Adapted:
        """Make a saved location fit the present data.

        Unless ``strict``, samples that read back differently from the saved ones give a warning, not an error.
        """
        changed = saved.changed_in(self.source._identity())
        return Adapted(None) if _SHAPES.intersection(changed) else Adapted(location, saved.same_seed and not changed)

    def names_of(self, ids: Sequence[Any]) -> list[Any] | None:
        """Return what the user calls the samples of a batch, from its ids as `run` gave them. None if it is unknown."""
        return self.source._names_of(list(ids))

    def shard_of(self, sample_id: Any) -> Hashable | None:
        """Return the shard that a sample's id names, if it names one."""
        return None

    def location_for_restart(self, location: Location) -> Location | None:
        """Return what is kept of a location when its epoch starts again."""
        return None

    def report_tail(self, cursor: Cursor, ledger: Ledger) -> None:
        """Say what the rest of the epoch leaves out or repeats, if that is known beforehand."""

    def task_plans(self) -> Mapping[TaskName, "Plan"]:
        return {}

    # The rest is for plans with random access.

    def cursor_at(self, start: Cursor, steps: int) -> Cursor | None:
        """Return the cursor after so many steps from ``start``, or None without random access."""
        return None

    def batches(self, start: Cursor) -> Iterator[list[int]]:
        """Yield the indices of this rank's batches."""
        raise TypeError(f"A {self.facts.name} has no indices to list. Iterate its loader.")

    def num_indices(self) -> int:
        """Return the number of indices in a whole epoch of those batches."""
        raise TypeError(f"A {self.facts.name} has no number of indices.")
