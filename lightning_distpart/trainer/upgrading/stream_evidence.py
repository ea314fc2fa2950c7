"""What the ranks' looks at a stream show together."""

import os
from collections import Counter
from functools import cached_property
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader

from lightning_distpart.loading.inspection import length_of
from lightning_distpart.loading.upgrade import batch_size_of
from lightning_distpart.order.steps import Layout
from lightning_distpart.runtime.child import CAN_FORK
from lightning_distpart.runtime.rank_seeds import are_seeded_apart
from lightning_distpart.sources.libraries import is_repeatable, web_dataset
from lightning_distpart.sources.stream.look import LongLook, StreamLook, head_in_last_worker, look_at, look_further
from lightning_distpart.trainer.upgrading.choice import Occasion


class StreamEvidence:
    """Every answer is the same on all ranks. Some take a further look, so all ranks must ask for them together."""

    def __init__(self, loader: DataLoader[Any], occasion: Occasion) -> None:
        self._loader, self._team = loader, occasion.team
        self._layout = Layout(occasion.rank, occasion.world_size, batch_size_of(loader))
        look = StreamLook(("",), repeats_itself=True)  # without a fork, the readers still compare as they go
        if CAN_FORK:
            trained = [part for part in occasion.trainer.lightning_module.parameters() if part.requires_grad]
            look = look_at(loader, self._layout, trained)
        self.looks, lengths, workers = zip(
            *self._team.gather((look, length_of(loader.dataset), loader.num_workers)), strict=True
        )
        self.workers: int = max(workers)
        self.differs = len({look.head for look in self.looks}) > 1 or len(set(lengths)) > 1
        """Whether the ranks' streams differ although their global generators were seeded alike."""
        self.differs |= web_dataset.splits_by_rank(loader.dataset)
        self.draws = any(look.generators for look in self.looks)
        """Whether it draws from the global generators."""
        self.seeded_apart = are_seeded_apart(self._team)
        self.generators_differ = len({look.generators for look in self.looks}) > 1
        workers_are_apart = bool(self.workers) and os.environ.get("PL_SEED_WORKERS") == "1"
        self.draws_apart = self.draws and occasion.world_size > 1 and (self.generators_differ or workers_are_apart)
        """Whether those draws would differ between the ranks under plain DDP."""
        self.is_apart_on_purpose = self.draws_apart and (self.seeded_apart or "PL_GLOBAL_SEED" in os.environ)

    @cached_property
    def only_shuffles(self) -> bool | None:
        """Whether other global seeds give the same samples in another order. None if a long stream does not show it."""
        if not self._long_looks:
            return None
        samples = Counter(chain.from_iterable(look.samples for look in self._long_looks))
        reseeded = Counter(chain.from_iterable(look.reseeded for look in self._long_looks))
        if all(look.is_whole for look in self._long_looks):
            return samples == reseeded
        are_distinct = all(len(set(look.samples)) == len(look.samples) for look in self._long_looks)
        return True if are_distinct and len(samples.keys() & reseeded.keys()) > 1 else None

    @cached_property
    def splits_inside_workers(self) -> bool:
        """Whether it takes the rank's share only where it finds itself in a worker."""
        is_unknown = self.workers and not is_repeatable(self._loader.dataset)
        return bool(is_unknown) and len(set(self._worker_heads)) > 1

    @cached_property
    def workers_add_samples(self) -> bool:
        """Whether several workers are seen to give samples that one reader of the stream would not."""
        if self.workers <= 1 or is_repeatable(self._loader.dataset):
            return self.workers > 1 and web_dataset.is_sliced(self._loader.dataset)
        if self.draws and self.only_shuffles is False:
            return True
        pairs = zip(self._worker_heads, self._long_looks, strict=False)
        return not self.draws and any(look.is_whole and not set(head) <= set(look.samples) for head, look in pairs)

    @cached_property
    def _long_looks(self) -> list[LongLook]:
        looks = self._team.gather(look_further(self._loader, self._layout))
        return [] if None in looks else list(filter(None, looks))

    @cached_property
    def _worker_heads(self) -> list[tuple[str, ...]]:
        return self._team.gather(head_in_last_worker(self._loader) if self._loader.num_workers else ())
