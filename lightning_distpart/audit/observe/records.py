"""What one rank observes of one loader, as plain records. Ranks exchange these, and every check is a function of them.

`sampling` fills in a `Sampling`, `probes` a `Probes`, and `tally` a `Shard`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lightning_distpart.audit.observe.contents import ContentSketch
from lightning_distpart.data.fingerprint import Fields
from lightning_distpart.workers.tolerance import BadSample

SampleId = Callable[[Any], object] | str | int
Identification = Literal["indices", "root indices", "ids", "own indices", "contents"]
"""How samples are told apart. The first three mean the same on every rank."""
COMPARABLE = ("indices", "root indices", "ids")


class Settings(NamedTuple):
    """The Trainer's options that turn a fault into an intention."""

    leaves_whole: bool
    """Whether the user has turned Lightning's samplers off, or the Strategy may leave a stream whole, as DDP does."""
    overfits: bool


@dataclass(frozen=True)
class Sampling:
    """What a loader says of itself. It explains a finding and tells wanted repeats from faults; it proves nothing."""

    name: str
    kind: Literal["dataset", "stream", "queue", "opaque"] = "dataset"
    """A queue is a map-style dataset that ignores the index. An opaque loader makes batches in a way of its own."""
    ours: bool = False
    """Whether it is a `PartitionedLoader`."""
    presplit: bool = False
    indexed: bool = False
    """Whether the dataset is map-style, and the indices that reach it can be watched."""
    has_ids: bool = False
    """Whether a stream names its samples through its batch sampler."""
    size: int | None = None
    length: int | None = None
    steady: bool = False
    """Whether the loader can be trusted to deliver ``length`` batches."""
    batch_size: int | None = None
    workers: int = 0
    place: tuple[int, int] | None = None
    """The rank and the number of ranks that the sampler splits by."""
    repeats: bool | None = None
    """Whether the sampler means to draw a sample several times. None for one that is not known."""
    draws: int | None = None
    """How many samples a pass should cover."""
    padding: int | None = None
    drops_tail: bool = False
    fixed_order: bool = False
    wrapped: bool = False
    """Whether Lightning deals out the user's sampler."""
    split_twice: bool = False
    mixes_samples: bool = False
    turns: int = 1
    """The batches in a step: in training, one for each virtual device that this rank stands for."""
    packed_rows: int | None = None
    """Their number, if the samples are such rows. An index then names its row modulo that."""
    left_out: int = 0
    """The samples that a training pass leaves out by design, because they fit none of its batches."""
    chosen: Sequence[Any] | None = None
    """The indices that the sampler chooses from, if they are known. They may be many, so they are never sent."""

    @property
    def readers(self) -> int:
        """How many of a rank's processes read by themselves, as the workers of a stream do. They take turns."""
        return max(self.workers, 1) if self.kind == "stream" else 1


@dataclass
class Probes:
    """Reads of a few indices of a dataset, each from the same seeds."""

    size: int = 0
    samples: dict[int, Fields] = field(default_factory=dict)
    unstable: dict[str, int] = field(default_factory=dict)
    """The fields that differ between two reads from the same global seeds, each with an index where it does."""
    unexplained: dict[str, int] = field(default_factory=dict)
    """Those of them that differ even when the dataset's own generators are seeded too."""
    irreproducible: dict[str, int] = field(default_factory=dict)
    """Those of these that differ between two copies, as the clock's do. The rest follow from earlier reads."""
    augmented: dict[str, int] = field(default_factory=dict)
    """The fields that follow the global generators."""
    reseeded: dict[str, int] = field(default_factory=dict)
    """The global generators that a read reseeds."""
    selection: bytes | None = None
    """The digest of a Subset's indices."""
    varies_by_index: bool = False
    varies_when_seeded: bool = False
    """Whether ``samples`` follow from the index and the seeds alone, those of the dataset's own generators included."""
    ignores_index: bool = False
    """Whether each read gives the next sample, whatever the index."""
    failure: str | None = None
    unread: bool = False
    """Whether the failure is only that no read was made, so that the indices may still be positions."""

    @property
    def may_ignore_index(self) -> bool:
        """Whether different indices might give the same samples on different ranks."""
        if self.unread:
            return self.failure != "skipped"
        return bool(self.unstable or self.augmented) and not self.varies_by_index

    @property
    def signature(self) -> Hashable | None:
        """A value that is equal for equal datasets, or None where the probes cannot tell datasets apart."""
        digests = tuple(
            tuple(item for item in sample.items() if item[0] not in self.unstable) for sample in self.samples.values()
        )
        # What is left beside unstable fields may be a few labels, which different datasets can have in common.
        distinctive = self.varies_by_index and (not self.unstable or len(set(digests)) == len(digests))
        return (self.size, self.selection, digests) if distinctive else None


@dataclass
class RankSetup:
    """What a rank knows of a loader before its first step."""

    rank: int
    data_rank: int
    """The rank among the data-parallel ranks. Ranks that have the same one are peers."""
    sampling: Sampling
    probes: Probes
    root_probes: Probes
    """Of the dataset beneath any Subsets."""
    settings: Settings


@dataclass
class Shard(RankSetup):
    """What one rank has taken from a loader in one epoch. Of peers, the checks take the first one's for all."""

    steps: int = 0
    seen: int = 0
    first_pass: int = 0
    """The samples seen before the loader began again, as the shorter ones in a ``CombinedLoader`` do."""
    unique: int | None = None
    largest_batch: int = 0
    complete: bool = False
    """Whether the epoch is over, and was a whole pass."""
    head: list[list[Hashable]] = field(default_factory=list)
    """The ids or digests of the samples in the first batches."""
    order: int = 0
    """A checksum of all the ids, in order, for comparing peers."""
    fields: dict[int, Fields] = field(default_factory=dict)
    """The digests of a few steps' batches, for comparing peers."""
    sketches: dict[str, dict[int, ContentSketch]] = field(default_factory=lambda: defaultdict(dict))
    """The contents of "samples" and of whole "batches", by worker, where ids are missing or may not name them."""
    lost: str | None = None
    """Why the ids could not be followed."""
    id_error: str | None = None
    """What ``sample_id`` has raised."""
    task_steps: Counter[Hashable] = field(default_factory=Counter)
    """By the batches' ``"task"`` field, the steps that were of one task."""
    task_samples: Counter[Hashable] = field(default_factory=Counter)
    task_order: int = 0
    """A checksum of all the steps' tasks, in order."""
    mixes_tasks: bool = False
    """Whether tasks have shared a batch."""
    data_wait: float = 0.0
    quarter_waits: Sequence[float] = ()
    """A step's mean wait for data in each quarter of the pass. It is empty for a pass that is too short to tell."""
    bad_samples: Sequence[BadSample] = ()


class Account(NamedTuple):
    """What a `PartitionedLoader` has noted of its own pass. The defaults stand for any other loader."""

    dropped: int | None = None
    """The samples that it has left out, if it keeps that count."""
    unknown_loss: str | None = None
    """What it has left out, where it does not know how much that is."""
    empty_batches: int = 0
    """This rank's steps in which no sample could be read."""
    tasks: Mapping[Hashable, tuple[float | None, int | None]] = {}
    """Each task's wanted share and its size, where they are known."""
