"""What a reader does with a sample that cannot be read, under ``max_bad_samples``.

It puts a `Patch` in the sample's place, which travels wherever the sample would have. A batch that had any is wrapped
in a `PatchedBatch`, and only the `Schedule` unwraps that. So nothing in between counts samples any differently.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_distpart.data import Sample
from lightning_distpart.order.keys import Ints
from lightning_distpart.order.substitutes import Substitutes, any_beside

_LONGEST_ERROR = 300
_MOST_LISTED = 50


@dataclass(frozen=True)
class BadSample:
    """A sample that could not be read.

    Attributes:
        id: Its id, as `sample_ids` gives it.
        error: The exception that it raised, as text.
    """

    id: Any
    error: str


class Failure:
    """What an attempt to read gives in place of a sample. It keeps only text, since an error may not be picklable."""

    def __init__(self, error: Exception) -> None:
        message = " ".join(str(error).split())[:_LONGEST_ERROR]
        self.text = f"{type(error).__name__}: {message}".removesuffix(": ")


@dataclass(frozen=True)
class Patch:
    """Stands for a sample that could not be read, or a packed row with such a document."""

    bad: tuple[BadSample, ...]
    """That one, and the substitutes that failed too."""
    name: Any = None
    """The id of ``sample``. None if there is none, and the row is left out."""
    sample: Sample = None


@dataclass(frozen=True)
class Changes:
    """How a batch differs from the planned one."""

    bad: tuple[BadSample, ...]
    names: dict[int, Any]
    """As `Patch.name`, for each row that has changed."""

    def kept(self, of_rows: Iterable[Any]) -> list[Any]:
        return [value for row, value in enumerate(of_rows) if self.names.get(row, row) is not None]

    def renamed(self, planned: Iterable[Any]) -> list[Any]:
        return self.kept(self.names.get(row, name) for row, name in enumerate(planned))


class PatchedBatch(NamedTuple):
    """A tuple, so that ``pin_memory`` finds the batch in it."""

    batch: Any
    changes: Changes


@dataclass(frozen=True)
class Tolerance:
    """What a reader needs to put up with one source's bad samples."""

    limit: int
    training: bool
    task: Hashable = None
    substitutes: Substitutes = any_beside
    beside: Any = None
    """For ``substitutes``, where a request brings none."""
    names: Sequence[int] | Ints | None = None
    """What the user calls each index, if not by itself."""
    allowed: Any = None
    """For each index, whether it may be a substitute. Without this, all may."""

    def allows(self, index: Any) -> bool:
        return self.allowed is None or bool(self.allowed[index])

    def in_task(self, name: Any) -> Any:
        return name if self.task is None else (self.task, name)

    def patch(self, name: Any, failure: Failure, attempts: Iterable[tuple[Any, Sample | Failure]]) -> Patch:
        """``attempts`` reads one substitute after another, and gives each after its id. Evaluation takes none."""
        first = BadSample(self.in_task(name), failure.text)
        if not self.training:
            return Patch((first,))
        bad = {repr(name): first}
        for other, sample in attempts:
            if type(sample) is not Failure:
                return Patch(tuple(bad.values()), self.in_task(other), sample)
            bad.setdefault(repr(other), BadSample(self.in_task(other), sample.text))
            if len(bad) > self.limit:  # the training process stops the run, with all that it knows of
                return Patch(tuple(bad.values()))
        raise RuntimeError(
            f"Sample {first.id!r} cannot be read, and neither can any that may take its place. Mend these, "
            f"or take them out of the data:{listed(list(bad.values()))}"
        )

    def substitutes_for(self, index: Any, key: int, beside: Any) -> Iterator[Any]:
        """Yield each index that may take this one's place once, the best first."""
        tried = {repr(index)}  # a sampler's keys need not be hashable
        for other in self.substitutes(index, key, self.beside if beside is None else beside):
            if self.allows(other) and repr(other) not in tried:
                tried.add(repr(other))
                yield other

    def name_of(self, index: Any) -> Any:
        return index if self.names is None else int(self.names[index])


def collate_patched(collate: Callable[[list[Sample]], Any], samples: list[Sample]) -> Any:
    if Patch not in map(type, samples):
        return collate(samples)
    patches = {row: sample for row, sample in enumerate(samples) if type(sample) is Patch}
    bad = tuple(one for patch in patches.values() for one in patch.bad)
    changes = Changes(bad, {row: patch.name for row, patch in patches.items()})
    kept = changes.kept(sample.sample if type(sample) is Patch else sample for sample in samples)
    return PatchedBatch(collate(kept) if kept else None, changes)


def too_many(limit: int, bad: Sequence[BadSample]) -> RuntimeError:
    return RuntimeError(
        f"More than max_bad_samples={limit} samples cannot be read. Mend these, take them out of the data, or raise "
        f"max_bad_samples:{listed(bad)}"
    )


def listed(bad: Sequence[BadSample]) -> str:
    more = f"\n  and {len(bad) - _MOST_LISTED} more" if len(bad) > _MOST_LISTED else ""
    return "".join(f"\n  sample {one.id!r}: {one.error}" for one in bad[:_MOST_LISTED]) + more


def in_order(bad: Iterable[BadSample]) -> list[BadSample]:
    """Return each once, by id."""
    return sorted({repr(one.id): one for one in bad}.values(), key=lambda one: _sort_key(one.id))


def _sort_key(name: Any) -> tuple[Any, ...]:
    """Ids need not be comparable: one task may have indices and another records, and a sampler any keys."""
    if isinstance(name, tuple | list):
        return 2, [_sort_key(part) for part in name]
    return (0, name) if isinstance(name, int) else (1, repr(name))
