"""The base of sources that read a dataset by index.

It holds the dataset, and what does not depend on the order: the size, the names of samples, and the rule for bad ones.
`sources.indexed` adds an order of samples, and `sources.batches` an order of whole batches.
"""

from functools import cached_property
from typing import Any

import numpy as np

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Context
from lightning_distpart.core.source import Facts, Identity, Source, source_repr
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.datasets import (
    Indexable,
    WholeBatches,
    beneath_subsets,
    subset_indices,
)
from lightning_distpart.data.fingerprint import digest
from lightning_distpart.order.substitutes import Substitutes, any_beside
from lightning_distpart.sources.columns import indexable_length
from lightning_distpart.workers.tolerance import Tolerance


class MapSource(Source):
    """A source that reads a dataset by index. See `IndexedSource` and `BatchSource` for its two kinds of order."""

    _made_its_own_subset = False
    """Whether the user knows the samples by their indices in the dataset beneath ``dataset``."""

    def __init__(self, dataset: Indexable) -> None:
        self.dataset = dataset
        self._size = indexable_length(dataset)

    def _facts(self) -> Facts:
        return self._known_facts

    @cached_property
    def _known_facts(self) -> Facts:
        """They never change, and a mixture of many tasks asks for them often."""
        return self._describe()

    def _describe(self) -> Facts:
        """Return the facts. A subclass adds to those of its base."""
        name = type(self).__name__
        reads_whole_batches = isinstance(beneath_subsets(self.dataset), WholeBatches)
        return Facts(name, None, self._size, indexed=True, not_mixable=name if reads_whole_batches else None)

    def _without_data(self) -> Source:
        return copy_with(self, dataset=range(len(self.dataset)))

    def _names_of(self, drawn: list[Any]) -> list[Any]:
        return [int(self.dataset.indices[index]) for index in drawn] if self._made_its_own_subset else drawn

    def _tolerance(self, context: Context) -> Tolerance | None:
        if not context.max_bad_samples:
            return None
        names = self.dataset.indices if self._made_its_own_subset else None
        return Tolerance(context.max_bad_samples, context.training, context.task, self._substitutes(), names=names)

    def _substitutes(self) -> Substitutes:
        """Return the rule for what training takes in place of a sample that cannot be read."""
        return any_beside

    def _report_draws(self, seed: int, number: int, ledger: Ledger) -> None:
        """Say if a pass takes more or fewer samples than another source draws for it."""

    def _given(self) -> tuple[Indexable, int]:
        """Return the dataset that the user gave, and the size that it had then."""
        return self.dataset, self._size

    @cached_property
    def _selection(self) -> Identity:
        """The part of the identity that all such sources have. Two splits may have one size but other indices."""
        dataset, size = self._given()
        indices = subset_indices(dataset)
        if indices is None or indices.dtype.kind not in "iu":
            return {"size": size}
        return {"size": size, "subset": digest(np.asarray(indices, dtype=np.int64))}

    def _require_unchanged_size(self) -> None:
        dataset, size = self._given()
        may_grow = self._facts().follows_sampler  # the user's sampler says which indices are drawn
        if len(dataset) < size or (len(dataset) > size and not may_grow):
            raise ValueError(
                f"The dataset had {size} samples when its source was made, and has {len(dataset)} now. "
                "Make a new source and loader; in a Trainer, set reload_dataloaders_every_n_epochs=1."
            )

    def _repr_with(self, **options: object) -> str:
        dataset, size = self._given()
        return source_repr(self._facts().name, f"<{type(dataset).__name__} of {size}>", **options)
