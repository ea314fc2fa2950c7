"""Taking a Hugging Face ``IterableDataset`` apart by its own shards, and telling what each shard is.

`Stream.from_shards` uses a `HuggingFaceShards` as its ``read`` function, with the shards' numbers as its list.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from lightning_distpart.data.fingerprint import blake_digest
from lightning_distpart.data.foreign import is_from
from lightning_distpart.sources.libraries.hugging_face import (
    Stage,
    inputs_of,
    is_stage,
    is_unseeded,
    private_copy,
    shuffles_of,
    stages_in,
    with_inputs,
)

Name = tuple[str | int | float, ...]
_ACROSS_SHARDS = re.compile("SkipExamples|TakeExamples|CyclingMultiSources")


class _Shard(NamedTuple):
    """One shard of a Hugging Face stream."""

    part: Stage
    number: int
    """Its place among the part's shards."""
    name: Name
    """Empty if nothing tells it from the others."""


class HuggingFaceShards:
    """Reads one of the dataset's own shards by its number."""

    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "shard"):
            raise ValueError(
                f"from_shards needs datasets 3.1 or later, but {sys.modules['datasets'].__version__} is installed. "
                "Upgrade it, or use Stream(dataset)."
            )
        if dataset._distributed:
            raise ValueError(
                "This dataset was made with split_dataset_by_node(), so from_shards would split it a second time. "
                "Leave that call out, or use Stream(dataset, presplit=True)."
            )
        stages = (stage for part in _parts(dataset._ex_iterable) for stage in stages_in(part))
        if any(
            _ACROSS_SHARDS.search(type(stage).__name__) or getattr(stage, "with_indices", False) for stage in stages
        ):
            raise ValueError(
                "This dataset was made with skip(), take(), interleave_datasets() or with_indices=True, which act "
                "differently on each shard alone, so from_shards would give other samples. Use Stream(dataset), or "
                "split it by files."
            )
        self.dataset = dataset

    def __call__(self, index: int) -> Any:
        part, number, _ = self._shards[index]
        return private_copy(self.dataset, part).shard(num_shards=part.num_shards, index=number)

    def __getstate__(self) -> dict[str, Any]:
        return {"dataset": self.dataset}

    @property
    def num_shards(self) -> int:
        return len(self._shards)

    def names(self) -> list[Any]:
        """Return a distinct plain value for each shard, which is the same in every process."""
        if not all(shard.name for shard in self._shards):
            # A number means the same shard only after the same shuffles.
            seeds = [blake_digest(shuffle.generator.bit_generator.state) for shuffle in self._shuffles_of_shards()]
            return [(index, *seeds) if seeds else index for index in range(self.num_shards)]
        names = []
        seen = Counter[Name]()
        for _, _, name in self._shards:
            names.append((*name, f"copy {seen[name]}") if seen[name] else name)
            seen[name] += 1
        return names

    @cached_property
    def _shards(self) -> list[_Shard]:
        parts = _parts(self.dataset._ex_iterable)
        shards = [_Shard(part, number, name) for part in parts for number, name in enumerate(_names(part))]
        if len(shards) == 1 or not any(is_unseeded(shuffle.generator) for shuffle in self._shuffles_of_shards()):
            return shards
        # The shuffle has put the shards in an order that no other rank or restart shares.
        if not all(shard.name for shard in shards):
            raise ValueError(
                "This dataset was shuffled without a seed, and its shards have no names by which the ranks could "
                "agree on them. Use shuffle(seed=0), with the same seed on all ranks."
            )
        return sorted(shards, key=lambda shard: repr(shard.name))

    def _shuffles_of_shards(self) -> list[Any]:
        """In older versions, a shuffle leaves the shards in order until a pass starts."""
        return [] if hasattr(self.dataset, "_shuffling") else shuffles_of(self.dataset)


def _parts(stage: Stage) -> list[Stage]:
    """Undo the interleaving by which ``shuffle`` in datasets 5.0 hides groups of shards behind each one."""
    if not any(map(_interleaves_for_a_shuffle, stages_in(stage))):
        return [stage]
    if _interleaves_for_a_shuffle(stage):
        inputs = inputs_of(stage.ex_iterable)
    elif hasattr(stage, "ex_iterable") or is_stage(stage, "VerticallyConcatenated"):
        inputs = inputs_of(stage)
    else:
        return [stage]
    return [with_inputs(stage, [part]) for inner in inputs for part in _parts(inner)]


def _interleaves_for_a_shuffle(stage: Stage) -> bool:
    return (
        is_stage(stage, "BufferShuffled")
        and is_stage(stage.ex_iterable, "CyclingMultiSources")
        and stage.ex_iterable.stopping_strategy == "all_exhausted_without_replacement"
    )


def _names(stage: Stage) -> list[Name]:
    """Name each shard from the readers' arguments. Asking ``shard`` for each would take quadratic time."""
    count = stage.num_shards
    inputs = list(map(_names, inputs_of(stage)))
    if not inputs:  # each list among a reader's arguments has an item for each shard
        lists = [value for value in getattr(stage, "kwargs", {}).values() if isinstance(value, list)]
        inputs = [[tuple(_plain_values(item)) for item in items] for items in lists]
    elif sum(map(len, inputs)) == count:
        return [name for names in inputs for name in names]
    if count == 1:
        return [_joined([name for names in inputs for name in names])]
    return [_joined([names[index] for names in inputs if len(names) == count]) for index in range(count)]


def _joined(names: list[Name]) -> Name:
    """Several of a reader's arguments may hold the same file."""
    return tuple(value for name in dict.fromkeys(names) for value in name)


def _plain_values(item: Any) -> Iterator[str | int | float]:
    if isinstance(item, str | os.PathLike):
        yield str.__str__(os.fsdecode(item))  # a plain str, where the library has a subclass
    elif isinstance(item, Integral):
        yield int(item)
    elif isinstance(item, float):
        yield float(item)
    elif isinstance(item, bytes | range):
        yield blake_digest(item)
    elif isinstance(item, Mapping):
        yield from _plain_values([item[key] for key in sorted(item, key=str)])
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _plain_values(part)
    elif is_from(item, "datasets", "FilesIterable", "ArchiveIterable"):
        yield from _plain_values(getattr(item, "args", ())[:1])
    elif is_from(item, "datasets", "Dataset"):
        # From to_iterable_dataset. The dataset's own fingerprint may be random, or depend on a file's date.
        ends = item.with_format("arrow")[[0, len(item) - 1]].to_pylist() if len(item) else []
        yield from (len(item), blake_digest(ends))
