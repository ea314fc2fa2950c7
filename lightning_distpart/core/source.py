"""The interface behind every source: its facts, its identity, and its plan for one rank.

A source says what to draw, and knows nothing of devices. `core.plan` has the plan that cuts it into a rank's steps. The
loader, the audit, `preview` and the Trainer code know a source only through these two.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from lightning_distpart.core.pickling import Unchangeable
from lightning_distpart.data import Sample
from lightning_distpart.order.keys import Ints

TaskName = str | int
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
    own_share: bool = False
    """Whether each rank holds or reads a share of its own in training, for which the ranks must communicate."""
    presplit: bool = False
    """Whether the user's code does the splitting, so that one id names different samples on different ranks."""
    follows_sampler: bool = False
    """Whether the order comes from a sampler that the user may change between epochs, along with the dataset's size."""
    not_for_evaluation: str | None = None
    """Why it cannot give each sample once."""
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
    isolates: bool = False
    """Whether it has packed rows whose documents must not see each other."""
    max_tokens: int | None = None
    """The budget that sizes its batches, if it has one."""
    notice: str | None = None
    """What to log when it is read."""
    label: Callable[[Sample], Hashable] | None = None
    """Gives the class of a stream's raw sample."""


class AnySource:
    """One of our sources, or a user's `CustomSource`."""

    dataset: Any


class Source(AnySource, Unchangeable, ABC):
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
    def _plan(self, context: Any) -> Any:
        """Return the `Plan` for a `Context`. Their module imports this one, so only subclasses name their types."""

    @abstractmethod
    def _without_data(self) -> "Source":
        """Return a copy that gives indices, or a stream's raw samples, in the same order."""

    def _agreement(self) -> Identity:
        """Return all that the ranks must have in common."""
        return self._identity()

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        """Return what a checkpoint keeps of each list of shards, by task. Outside a mixture the key is empty."""
        return {}

    def _reweightable(self) -> dict[str, Any]:
        """Return each `Reweightable` that is this source or inside it, by a name for its place."""
        return {}

    def _reordered_since_version_1(self) -> bool:
        """Whether a pass may have had another order when a state of format version 1 was saved."""
        return False

    def _for_peek(self) -> "Source":
        """Return a source that can be read without disturbing a pass over this one."""
        return self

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
    """Return the lines to log when a source is read, with those of its tasks."""
    facts = source._facts()
    if facts.notice:
        return [facts.notice]
    return [f"In the task {name!r}, {line}" for name, task in facts.tasks.items() for line in notices_of(task)]


def facts_of(loader: object) -> Facts | None:
    """Return the facts of a `PartitionedLoader`'s source, and None for any other loader."""
    source = getattr(loader, "source", None)
    return source._facts() if isinstance(source, Source) else None


def source_repr(source: object, *arguments: str, **options: object) -> str:
    """Return text like the call that made a source, or one of this name. Options that are None are left out."""
    named = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"{source if isinstance(source, str) else type(source).__name__}({', '.join([*arguments, *named])})"
