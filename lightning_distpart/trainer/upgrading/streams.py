"""Choosing what a DataLoader over an ``IterableDataset`` becomes.

=============================================================  ==================================================
The training stream                                            Becomes
=============================================================  ==================================================
is declared to be split, by ``presplit=True`` or its library   a presplit `Stream`, or the user's own loader
is seen to be the same on all ranks and workers                a `Stream`, split among the ranks
is seen to be the same on all ranks, but not on all workers    the user's loader, whose batches the ranks share
anything else                                                  the user's own loader, whose last batches are shared
=============================================================  ==================================================
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.utils.data import DataLoader

from lightning_distpart.core.source import Source
from lightning_distpart.core.state import SavedState
from lightning_distpart.data.epochs import takes_epoch, tell_epoch
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.upgrade import batch_size_of
from lightning_distpart.seeding.generators import (
    generator_states,
    generators_preserved,
    seed_generators,
    seeds_from_key,
)
from lightning_distpart.seeding.rank_seeds import are_seeded_apart
from lightning_distpart.sources.adapters.own_loader import OwnLoader
from lightning_distpart.sources.adapters.own_workers import WorkerStart, own_copy
from lightning_distpart.sources.adapters.stock import has_own_worker_init_fn
from lightning_distpart.sources.libraries import is_repeatable, splits_by_rank, web_dataset
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.stream.assignment import other_shares
from lightning_distpart.trainer.internals.loaders import (
    injects_samplers,
    worker_init_fn_under_ddp,
)
from lightning_distpart.trainer.upgrading.choice import LeftAlone, Occasion
from lightning_distpart.trainer.upgrading.look import SAMPLES_COMPARED, Look, read_head
from lightning_distpart.workers.child import shared_channel

_MAY_REPEAT = "its workers may give the same samples in different orders"


class StreamChooser:
    """Every decision rests on what all ranks know, so all make the same."""

    def __init__(
        self, loader: DataLoader[Any], occasion: Occasion, presplit: bool, warn: Callable[[str], None]
    ) -> None:
        dataset: Any = loader.dataset
        saved = occasion.saved
        self._loader = loader
        self._dataset = dataset
        self._occasion = occasion
        self._team = occasion.team
        self._warn = warn
        is_declared = presplit or (occasion.training and splits_by_rank(dataset))
        mine = loader.num_workers, has_own_worker_init_fn(loader), is_declared
        self._workers, has_init_fn, self._is_declared = map(max, zip(*self._team.gather(mine), strict=True))
        self._has_init_fn = self._workers > 0 and has_init_fn
        # We know how to read these libraries' streams whole in each worker, and again and again.
        is_sliced = self._workers > 1 and web_dataset.is_sliced(dataset)
        self._is_known = is_repeatable(dataset) and not (self._has_init_fn or is_sliced)
        self._stream = Stream(dataset)
        self._epoch = saved.cursor.epoch + saved.epoch_finished if saved else occasion.trainer.current_epoch
        # With virtual devices, the run may not depend on the real ranks' seeds.
        self._is_seeded_alike = occasion.virtual_devices and not self._is_declared
        init_fn = worker_init_fn_under_ddp(loader, 0 if self._is_seeded_alike else occasion.trainer.global_rank)
        if not occasion.is_from_earlier_release:
            init_fn = WorkerStart(init_fn, occasion.seed, self._epoch)
        self._own = own_copy(loader, init_fn)

    def choose(self) -> Source:
        occasion = self._occasion
        is_declared = self._is_declared
        is_simple = self._is_known or not self._workers
        if occasion.saved and (as_saved := self._as_saved(occasion.saved)) is not None:
            return as_saved
        if is_declared and is_simple and (self._is_known or not occasion.training or self._may_be_seeded()):
            return self._presplit()
        if occasion.world_size == 1 and is_simple:
            return self._split()
        if not occasion.training:
            raise LeftAlone(
                "each rank evaluates the stream that it has. If that is all the data, you can have it split with "
                "DataLoader(Stream(dataset))"
            )
        if is_declared:
            return self._declared_after_a_look() if self._workers > 1 else self._own_loader()
        if occasion.world_size > 1 and not injects_samplers(occasion.trainer):
            return self._own_loader("use_distributed_sampler is off")
        return self._after_a_private_look() if self._is_known else self._after_a_look()

    def _as_saved(self, saved: SavedState) -> Source | None:
        """A position means something only to what saved it. Earlier releases chose by other rules."""
        if saved.data.get("presplit"):
            return self._presplit()
        ranks = (saved.cursor.location or {}).get("ranks")
        present = self._occasion.world_size
        if self._is_declared and isinstance(ranks, int) and ranks != present and not saved.epoch_finished:
            raise other_shares(ranks, present, "ranks")
        if not self._occasion.is_from_earlier_release:
            return None
        if saved.data["source"] == "DataLoader":
            return self._own_loader(None if self._is_declared else "the checkpoint was saved that way")
        return None if self._is_declared else self._split()

    def _may_be_seeded(self) -> bool:
        """A presplit `Stream` seeds the ranks alike, unless the user gave each a seed. They must not become alike."""
        return are_seeded_apart(self._team) or self._team.all_equal(fingerprint(generator_states()))

    def _after_a_private_look(self) -> Source:
        """Compare what a `Stream` would read, which seeds the library's shuffles and leaves the original as it is."""
        samples = PartitionedLoader(self._stream, mode="eval", batch_size=1, world_size=1, rank=0, collate_fn=list)
        doubt = read_head(iter(samples), self._team, SAMPLES_COMPARED).doubt
        return self._own_loader(doubt) if doubt else self._split()

    def _look(self, among: Team) -> Look:
        batches = -(-SAMPLES_COMPARED // batch_size_of(self._loader))
        if isinstance(limit := self._occasion.trainer.limit_train_batches, int):  # more might never be trained on
            batches = min(batches, limit)
        count = max(self._workers, *self._team.gather(batches))
        if not is_repeatable(self._dataset):
            tell_epoch(self._dataset, self._epoch)
        with ExitStack() as stack:
            if self._is_seeded_alike:
                stack.enter_context(generators_preserved())
                seed_generators(seeds_from_key(self._occasion.seed))
            return Look(self._own, self._team, count, among)

    def _declared_after_a_look(self) -> Source:
        """It splits itself among the ranks, but each of a rank's workers may give that whole share."""
        look = self._look(among=Team(1))
        if all(self._team.gather(_is_the_same_on_all_workers(look.head.digests, self._workers))):
            return self._presplit()
        return self._own_loader(None if look.asks_for_its_worker or not look.draws else _MAY_REPEAT, look.batches)

    def _after_a_look(self) -> Source:
        workers = self._workers
        look = self._look(among=self._team)
        head = look.head
        begun = look.batches
        if head.doubt:
            return self._own_loader(head.doubt if self._occasion.world_size > 1 else None, begun)
        if not workers:
            # A Stream seeds the generators and sets the epoch, and must then read from the start.
            if look.has_left_a_trace and look.draws:
                return self._dealt(begun)
            if look.has_left_a_trace or not (look.draws or takes_epoch(self._dataset)):
                self._stream._kind.begun = look.samples
                self._stream._kind.looked_at = len(head.batches) * batch_size_of(self._loader)
            return self._split()
        if _is_the_same_on_all_workers(head.digests, workers):
            return self._split()
        has_shares = look.asks_for_its_worker or workers == 1
        if not look.draws or any(self._team.gather(shared_channel(self._dataset))):
            return self._dealt(begun) if has_shares or self._has_init_fn else self._own_loader(_MAY_REPEAT, begun)
        if not (look.asks_for_its_worker or self._has_init_fn):  # only the draws set the workers apart
            return self._split()
        return self._dealt(None) if has_shares else self._own_loader(_MAY_REPEAT, begun)

    def _split(self) -> Source:
        return self._as_stream(self._stream, length_of(self._dataset))

    def _presplit(self) -> Source:
        loader = self._loader
        stream = Stream(web_dataset.for_all_workers(self._dataset, loader.num_workers), presplit=True)
        if not self._occasion.training:
            return self._as_stream(stream, length_of(loader))
        length = self._common_length()
        if loader.drop_last and length is not None:
            sizes = self._team.gather(len(self._dataset))  # what fills no batch on one rank may do so with the others'
            length = sum(sizes) // (len(sizes) * batch_size_of(loader))
        return self._as_stream(stream, length)

    def _as_stream(self, stream: Stream, length: int | None) -> Source:
        kind = stream._kind
        kind.stated_length = length
        kind.restarts_if_changed = True
        kind.sees_workers = False
        kind.may_use_samples_up = not (self._is_known or self._occasion.is_from_earlier_release)
        return stream

    def _dealt(self, begun: Iterator[Any] | None) -> Source:
        """Without ``begun``, each pass starts its workers anew from our seeds, so that a resume can repeat it."""
        return OwnLoader(self._own, self._common_length(), is_dealt=True, begun=begun)

    def _own_loader(self, reason: str | None = None, begun: Iterator[Any] | None = None) -> Source:
        if reason:
            self._warn(
                f"The train loader's stream is read just as under plain DDP, as if it were already split, because "
                f"{reason}. If it does split itself, pass PartitionedDDPStrategy(presplit=True). If not, pass "
                "DataLoader(Stream(dataset)), with no worker_init_fn that divides it. If it splits by rank but not by "
                "worker, pass DataLoader(Stream(dataset, presplit=True))."
            )
        return OwnLoader(self._own, self._common_length(), is_dealt=False, begun=begun)

    def _common_length(self) -> int | None:
        """Return the steps that the ranks' batches make between them."""
        lengths: list[Any] = self._team.gather(length_of(self._loader))
        if None in lengths:
            return None
        steps, rest = divmod(sum(lengths), len(lengths))
        return steps + 1 if rest and not self._loader.drop_last else steps  # type: ignore[no-any-return]


def _is_the_same_on_all_workers(digests: list[bytes], workers: int) -> bool:
    """The workers take turns, so each batch is compared with the first worker's of its round."""
    are_same = all(digest == digests[number - number % workers] for number, digest in enumerate(digests))
    return 1 < workers <= len(digests) and are_same
