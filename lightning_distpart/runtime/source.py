"""The interface behind every source: its facts, and its plan for one rank."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_distpart.order.keys import Ints

if TYPE_CHECKING:
    from lightning_distpart.runtime.agreement import Team
    from lightning_distpart.runtime.plan import Context, Plan

Sample = Any
"""Whatever the user's dataset or stream gives."""
TaskName = str | int
Shortcut = Mapping[str, Any]
Identity = dict[str, int | str | bool]
Classes = tuple[list[Any], Ints]
"""The sorted classes, and each sample's place among them."""


class Facts(NamedTuple):
    """What other code may know of a source. Asking reads no sample and needs no other rank."""

    name: str
    size: int | None
    """The samples in one pass, if that is known beforehand."""
    dataset_size: int | None = None
    """Where samples are named by an index: how many there are to choose from."""
    indexed: bool = False
    """Whether every rank holds the whole of a map-style ``dataset``."""
    streamed: bool = False
    """Whether some of the data can only be iterated."""
    is_uncounted: bool = False
    """Whether ``size`` will be known once the plan has been prepared."""
    fixed_order: bool = False
    """Whether every pass has the same order."""
    repeats: bool = False
    """Whether an epoch may hold a sample several times by design."""
    covers_dataset: bool = False
    """Whether every sample is drawn before any comes again."""
    skipped: int = 0
    """The samples that are never drawn because they do not fit."""
    own_batches: bool = False
    """Whether the source sizes its batches, so that the loader needs no batch size."""
    slices_global_batches: bool = True
    """Whether a rank's batch is a slice of the batch that one rank would get with the same global batch size."""
    own_device_batch_size: bool = False
    """Whether the source fixes a batch size for each device, so that its global batch grows with the devices."""
    own_share: bool = False
    """Whether each rank holds or reads a share of its own in training, for which the ranks must communicate."""
    presplit: bool = False
    """Whether the user's code does the splitting, so that one id names different samples on different ranks."""
    follows_sampler: bool = False
    """Whether the order comes from a sampler that the user may change between epochs."""
    not_for_evaluation: str | None = None
    """Why it cannot give each sample once."""
    not_a_task: str | None = None
    """Why it cannot be a task of a mixture, with the remedy."""
    not_mixable: str | None = None
    """What it is, if its samples cannot share a batch with another source's."""
    tasks: Mapping[TaskName, "Source"] = {}
    mixes_samples: bool = False
    """Whether its tasks share a batch."""
    lengths: Ints | Callable[[Sample], Any] | None = None
    """Each sample's length in tokens, or its two lengths; for a stream, a function that gives them."""
    unit: str = "samples"
    """What ``size`` and the batch size count. See `Layout.unit`."""
    row_length: int | None = None
    """For packed rows, the tokens that each has room for. An index is then a row's number modulo ``dataset_size``."""
    notice: str | None = None
    """What to log when it is read."""
    label: Callable[[Sample], Hashable] | None = None
    """Gives the class of a stream's raw sample."""
    own_short_steps: bool = False
    """Whether, without ``drop_last``, it shares a short step among the ranks by a rule of its own."""


class AnySource:
    """One of our sources, or a user's `CustomSource`."""

    dataset: Any


class Source(AnySource, ABC):
    """What to draw, with no knowledge of devices or batches.

    Its methods begin with an underscore only to stay out of the exported classes' public names: the whole package
    calls them. Users extend `CustomSource`.
    """

    @abstractmethod
    def _facts(self) -> Facts: ...

    @abstractmethod
    def _identity(self) -> Identity:
        """Return the plain values that fix the order. Ranks compare them, and checkpoints store them.

        They are apart from the facts because a digest of many weights takes time.
        """

    @abstractmethod
    def _plan(self, context: "Context") -> "Plan":
        """Return one rank's way through this source."""

    @abstractmethod
    def _without_data(self) -> "Source":
        """Return a copy that gives indices, or a stream's raw samples, in the same order."""

    def _agreement(self) -> Identity:
        """Return all that the ranks must have in common."""
        return self._identity()

    def _draws(self, seed: int, epoch: int) -> Identity:
        """Return what fixes an epoch's order, for comparing ranks whose source follows a sampler."""
        return self._agreement()

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        """Return what a checkpoint keeps of each list of shards, by task. Outside a mixture the key is empty."""
        return {}

    def _shortcut(self, epoch: int) -> Shortcut | None:
        """Return what saves a resume from working its way to this epoch. The order is the same without it."""
        return None

    def _take_shortcut(self, shortcut: Shortcut) -> None:
        """It is from a source with the same identity."""

    def _reordered_since_version_1(self) -> bool:
        """Whether a pass may have had another order when a state of format version 1 was saved."""
        return False

    def _for_peek(self) -> "Source":
        """Return a source that can be read without disturbing a pass over this one."""
        return self

    def _without_collate_fns(self) -> "Source":
        """Return a source that leaves all collating to the loader."""
        return self

    def _watched(self, collate: Callable[[list[Sample]], Any]) -> Callable[[list[Sample]], Any]:
        """Return the ``collate_fn``, with any check that this source's batches need."""
        return collate

    def _reread_sampler(self) -> None:
        """Have the next pass draw from the user's sampler as it is now. See `Facts.follows_sampler`."""

    def _follow_length(self, team: "Team") -> None:
        """Give the next epoch the length that the user's sampler has now. All ranks call it together."""

    def _classes(self) -> Classes | None:
        """Return the samples' classes, if the source has them."""
        return None

    def _names_of(self, drawn: list[Any]) -> list[Any]:
        """Return what the user calls the samples at these indices."""
        return drawn

    def _require_exact_evaluation(self) -> None:
        if reason := self._facts().not_for_evaluation:
            raise ValueError(f"{reason}, so it cannot give exact evaluation. Pass the dataset itself, or a Subset.")


def notices_of(source: Source) -> list[str]:
    facts = source._facts()
    of_tasks = [f"In the task {name!r}, {line}" for name, task in facts.tasks.items() for line in notices_of(task)]
    return [facts.notice] if facts.notice else of_tasks


def facts_of(loader: object) -> Facts | None:
    """Return the facts of a `PartitionedLoader`'s source, and None for any other loader."""
    source = getattr(loader, "source", None)
    return source._facts() if isinstance(source, Source) else None


def source_repr(source: object, *arguments: str, **options: object) -> str:
    """Return text like the call that made a source, or one of this name. Options that are None are left out."""
    named = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"{source if isinstance(source, str) else type(source).__name__}({', '.join([*arguments, *named])})"


def digest(values: NDArray[Any]) -> str:
    """Return a short name for an array's contents, the same on every machine."""
    return hashlib.sha256(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data).hexdigest()[:16]


def digest_of_text(plain_values: object) -> str:
    """The same for strings and numbers, and lists or tuples of them."""
    return digest(np.frombuffer(ascii(plain_values).encode(), np.uint8))
