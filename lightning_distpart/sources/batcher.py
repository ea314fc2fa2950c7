"""The bases of sources that put a dataset's samples together: `Bucketed`, `Packed` and `Grouped`.

Each takes a source of indices in place of the dataset, and then puts that source's draws together. Every pass has as
many groups as a reference pass, so that the loader has a length. `order.draws` has the arithmetic.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, TypeVar

import numpy as np

from lightning_distpart.core.ledger import Ledger
from lightning_distpart.core.plan import Context
from lightning_distpart.core.source import Classes, Facts, Identity, Source
from lightning_distpart.core.weights import as_made
from lightning_distpart.data.copies import copy_with
from lightning_distpart.data.datasets import Indexable
from lightning_distpart.order.draws import Groups, draws_of, grouped
from lightning_distpart.order.keys import Ints, derive_key
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.base import MapSource
from lightning_distpart.sources.indexed import IndexedSource
from lightning_distpart.sources.uniform import Uniform
from lightning_distpart.workers.tolerance import Tolerance

Value = TypeVar("Value")
MOST_DRAWS = 10**9  # a pass's draws are held in memory


def dataset_and_order(name: str, data: Any) -> tuple[Indexable, IndexedSource | None]:
    """Return the dataset, and the source that draws from it. A plain shuffle needs none."""
    source = as_source(data)
    facts = source._facts()
    if not isinstance(source, IndexedSource) or facts.not_mixable:
        raise TypeError(
            f"{name} got the source {facts.name}. Give it a dataset, or one inside Uniform, Weighted, Balanced or a "
            f"CustomSource. For a MultiTask, put a {name} in each task."
        )
    if type(source) is Uniform and not (facts.fixed_order or facts.not_for_evaluation):
        return source.dataset, None
    if source.num_samples > MOST_DRAWS:
        raise ValueError(f"{name} takes at most {MOST_DRAWS:,} draws in an epoch. Lower num_samples.")
    return source.dataset, source


class Batcher(MapSource):
    """A subclass sets `_drawn`. If there is one, the subclass arranges its draws in place of the dataset's samples."""

    _drawn: IndexedSource | None = None
    _num_groups = 0
    """Those of every pass. This, the next and `_arranged` are for `_groups`."""
    _window: int
    _recent: tuple[tuple[object, Any], ...] = ()

    def _describe(self) -> Facts:
        facts = super()._describe()
        if self._drawn is None:
            return facts._replace(covers_dataset=True)
        own = self._drawn._facts()
        reason = own.not_for_evaluation
        return facts._replace(repeats=reason is not None, covers_dataset=reason is None, not_for_evaluation=reason)

    def _of_draws(self) -> Identity:
        """Return the part of the identity that is about the order."""
        return {f"drawn {name}": value for name, value in self._drawn._identity().items()} if self._drawn else {}

    def _reweightable(self) -> dict[str, Any]:
        return self._drawn._reweightable() if self._drawn else {}

    def _classes(self) -> Classes | None:
        return self._drawn._classes() if self._drawn else None

    def _for_peek(self) -> Source:
        return copy_with(self, _drawn=self._drawn and self._drawn._for_peek())

    def _require_unchanged_size(self) -> None:
        super()._require_unchanged_size()
        if self._drawn:
            self._drawn._require_unchanged_size()

    def _tolerance(self, context: Context) -> Tolerance | None:
        """A sample that is never drawn, such as a held-out one of weight 0, must not come in as a substitute."""
        tolerance = super()._tolerance(context)
        if tolerance is None or self._drawn is None:
            return tolerance
        draws = draws_of(self._drawn._order(0, 0), 0, self._drawn.num_samples)
        return replace(tolerance, allowed=np.bincount(draws, minlength=self._given()[1]) > 0)

    def _reference(self, most: int = MOST_DRAWS) -> Ints:
        """Return the reference pass's draws, which depend on neither the run's seed nor any weights that it assigns."""
        source: Any = self._drawn and as_made(self._drawn)
        return draws_of(source._order(0, 0), 0, min(source.num_samples, most))

    def _arranged(self, draws: Ints) -> tuple[Ints, Ints]:
        raise NotImplementedError

    def _groups(self, seed: int, number: int) -> Groups:
        """Return a pass's groups. If its draws make too few, more are drawn."""
        source = self._drawn
        assert source is not None

        def windows(seed: int) -> Iterator[Ints]:
            order = source._order(seed, number)
            for start in range(0, source.num_samples, self._window):
                yield draws_of(order, start, min(start + self._window, source.num_samples))

        lots = map(windows, chain([seed], (derive_key(seed, "more draws", extra) for extra in count())))
        if self._reweightable():  # its draws are alike all through a pass, so one window stands for any
            lots = ([window] for window in chain.from_iterable(lots))  # type: ignore[assignment]
        key = derive_key(seed, "anchors", number)
        return self._kept((seed, number), partial(grouped, lots, self._arranged, key, self._num_groups))

    def _report_draws(self, seed: int, number: int, ledger: Ledger) -> None:
        if self._drawn and self._num_groups:
            wanted = self._drawn.num_samples
            taken = int(np.count_nonzero(np.bincount(self._groups(seed, number).members[:, 0])))
            if taken != wanted:
                ledger.say(
                    f"So that its epochs have one length, {self!r} takes about {taken / wanted:.1f} times the {wanted} "
                    "draws of its source.",
                    dropped=max(wanted - taken, 0),
                )

    def _kept(self, name: object, make: Callable[[], Value]) -> Value:
        """Return what ``make`` gives for a pass. Each virtual device asks for the same, and a task for two by turns."""
        name = name, [one._in_force for one in self._reweightable().values()]
        for known, value in self._recent:
            if known == name:
                return value  # type: ignore[no-any-return]
        value = make()
        self._recent = (*self._recent[-1:], (name, value))
        return value


class Facade(Source):
    """`Packed` and `Bucketed` need one source for a dataset and another for a stream. This passes everything on."""

    _inner: Source

    @property
    def dataset(self) -> Any:
        """What the loader reads: a dataset (for `Packed`, that of the rows), or the `Stream`'s own ``dataset``."""
        return self._inner.dataset

    def __repr__(self) -> str:
        return repr(self._inner)

    def _facts(self) -> Facts:
        return self._inner._facts()

    def _identity(self) -> Identity:
        return self._inner._identity()

    def _agreement(self) -> Identity:
        return self._inner._agreement()

    def _plan(self, context: Context) -> Any:
        return self._inner._plan(context)

    def _without_data(self) -> Source:
        return self._inner._without_data()

    def _for_peek(self) -> Source:
        return self._inner._for_peek()

    def _reweightable(self) -> dict[str, Any]:
        return self._inner._reweightable()

    def _classes(self) -> Classes | None:
        return self._inner._classes()

    def _shard_lists(self) -> dict[str, dict[str, str]]:
        return self._inner._shard_lists()

    def _names_of(self, drawn: list[Any]) -> list[Any]:
        return self._inner._names_of(drawn)
