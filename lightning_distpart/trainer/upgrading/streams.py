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

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_distpart.loading.inspection import length_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.upgrade import batch_size_of
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.child import shared_channel
from lightning_distpart.runtime.epochs import takes_epoch, tell_epoch
from lightning_distpart.runtime.fingerprint import fingerprint
from lightning_distpart.runtime.rank_seeds import are_seeded_apart
from lightning_distpart.runtime.seeding import (
    generator_states,
    generators_preserved,
    sample_key_preserved,
    seed_generators,
    seeds_from_key,
)
from lightning_distpart.sources.libraries import is_repeatable, splits_by_rank, web_dataset
from lightning_distpart.sources.own_loader import OwnLoader
from lightning_distpart.sources.own_workers import WorkerStart, own_copy
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.stream.assignment import other_shares
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.upgrading.choice import Choice, LeftAlone, Occasion
from lightning_distpart.trainer.upgrading.look import SAMPLES_COMPARED, Look, read_head

_STREAM = "DataLoader(Stream(dataset))"
_MAY_REPEAT = "its workers may give the same samples in different orders"


class StreamChooser:
    """Every decision rests on what all ranks know, so all make the same."""

    def __init__(self, loader: DataLoader[Any], occasion: Occasion, presplit: bool) -> None:
        self._loader, self._occasion, self._team = loader, occasion, occasion.team
        self._dataset: Any = loader.dataset
        self._name = type(loader.dataset).__name__
        is_declared = presplit or (occasion.training and splits_by_rank(self._dataset))
        mine = loader.num_workers, internals.has_own_worker_init_fn(loader), is_declared
        self._workers, has_init_fn, self._is_declared = map(max, zip(*self._team.gather(mine), strict=True))
        self._has_init_fn = bool(self._workers and has_init_fn)
        # We know how to read these libraries' streams whole in each worker, and again and again.
        is_sliced = self._workers > 1 and web_dataset.is_sliced(self._dataset)
        self._is_known = is_repeatable(self._dataset) and not (self._has_init_fn or is_sliced)
        self._stream = Stream(loader.dataset)  # type: ignore[arg-type]
        # With virtual devices, the run may not depend on the real ranks' seeds.
        self._is_seeded_alike = occasion.is_virtual and not self._is_declared
        init_fn = internals.worker_init_fn_under_ddp(
            loader, 0 if self._is_seeded_alike else occasion.trainer.global_rank
        )
        if not occasion.is_from_earlier_release:
            init_fn = WorkerStart(init_fn, occasion.seed, occasion.first_epoch)
        self._own = own_copy(loader, init_fn)

    def choose(self) -> Choice:
        occasion, is_simple = self._occasion, self._is_known or not self._workers
        if occasion.training and (as_saved := self._as_saved()) is not None:
            return as_saved
        if self._is_declared and is_simple and (self._is_known or self._may_be_seeded()):
            return self._presplit()
        if occasion.world_size == 1 and is_simple:
            return self._split()
        if not occasion.training:
            reason = f"each rank evaluates the {self._name} that it has"
            remedy = f"If that is all the data, you can have it split with {_STREAM}"
            raise LeftAlone(f"{reason}. {remedy}", is_expected=self._is_declared)
        if self._is_declared:
            return self._declared_after_a_look() if self._workers > 1 else self._own_loader(None)
        if occasion.world_size > 1 and not internals.injects_samplers(occasion.trainer):
            return self._own_loader("use_distributed_sampler is off")
        return self._after_a_private_look() if self._is_known else self._after_a_look()

    def _as_saved(self) -> Choice | None:
        """A position means something only to what saved it. Earlier releases chose by other rules."""
        if (saved := self._occasion.saved) is None:
            return None
        if saved.data.get("presplit"):
            return self._presplit()
        ranks, present = (saved.cursor.location or {}).get("ranks"), self._occasion.world_size
        if self._is_declared and isinstance(ranks, int) and ranks != present and not saved.epoch_finished:
            raise other_shares(ranks, present, "ranks")
        if not self._occasion.is_from_earlier_release:
            return None
        if saved.data["source"] == "DataLoader":
            return self._own_loader(None if self._is_declared else "the checkpoint was saved that way")
        return None if self._is_declared else self._split()

    def _may_be_seeded(self) -> bool:
        """A presplit `Stream` seeds the ranks alike, unless the user gave each a seed. They must not become alike."""
        are_alike = len(set(self._team.gather(fingerprint(generator_states())))) == 1
        return are_seeded_apart(self._team) or are_alike or not self._occasion.training

    def _after_a_private_look(self) -> Choice:
        """Compare what a `Stream` would read, which seeds the library's shuffles and leaves the original as it is."""
        samples = PartitionedLoader(self._stream, mode="eval", batch_size=1, world_size=1, rank=0, collate_fn=list)
        doubt = read_head(iter(samples), self._team, SAMPLES_COMPARED).doubt
        return self._split() if doubt is None else self._own_loader(doubt)

    def _look(self, among: Team) -> Look:
        batches = -(-SAMPLES_COMPARED // batch_size_of(self._loader))
        if isinstance(limit := self._occasion.trainer.limit_train_batches, int):  # more might never be trained on
            batches = min(batches, limit)
        count = max(self._team.gather(max(batches, self._workers)))
        if not is_repeatable(self._dataset):
            tell_epoch(self._dataset, self._occasion.first_epoch)
        look = partial(Look, self._own, self._team, count, among)
        if not self._is_seeded_alike:
            return look()
        with generators_preserved(), sample_key_preserved():
            seed_generators(seeds_from_key(self._occasion.seed))
            return look()

    def _declared_after_a_look(self) -> Choice:
        """It splits itself among the ranks, but each of a rank's workers may give that whole share."""
        look = self._look(among=Team(1))
        if all(self._team.gather(_is_the_same_on_all_workers(look.head.digests, self._workers))):
            return self._presplit()
        return self._own_loader(None if look.asks_for_its_worker or not look.draws else _MAY_REPEAT, look.batches)

    def _after_a_look(self) -> Choice:
        dataset, workers, team = self._dataset, self._workers, self._team
        look = self._look(among=team)
        head, begun = look.head, look.batches
        if head.doubt is not None:
            return self._own_loader(head.doubt if self._occasion.world_size > 1 else None, begun)
        if not workers:
            # A Stream seeds the generators and sets the epoch, and must then read from the start.
            if look.has_left_a_trace and look.draws:
                return self._dealt(begun)
            if look.has_left_a_trace or not (look.draws or takes_epoch(dataset)):
                self._stream._kind.begun = look.samples
                self._stream._kind.looked_at = len(head.batches) * batch_size_of(self._loader)
            return self._split()
        if _is_the_same_on_all_workers(head.digests, workers):
            return self._split()
        has_shares = look.asks_for_its_worker or workers == 1
        if not look.draws or any(team.gather(shared_channel(dataset))):
            return self._dealt(begun) if has_shares or self._has_init_fn else self._own_loader(_MAY_REPEAT, begun)
        if not (look.asks_for_its_worker or self._has_init_fn):  # only the draws set the workers apart
            return self._split()
        return self._dealt(None) if has_shares else self._own_loader(_MAY_REPEAT, begun)

    def _split(self) -> Choice:
        self._stream._kind.stated_length = length_of(self._dataset)
        return self._as_stream(self._stream, f"has Stream in place of {self._name}, {self._occasion.split}")

    def _presplit(self) -> Choice:
        stream = Stream(web_dataset.for_all_workers(self._dataset, self._loader.num_workers), presplit=True)
        stream._kind.stated_length = self._common_length() if self._occasion.training else length_of(self._loader)
        if self._occasion.training and self._loader.drop_last and stream._kind.stated_length is not None:
            sizes = self._team.gather(len(self._dataset))  # what fills no batch on one rank may do so with the others'
            stream._kind.stated_length = sum(sizes) // (len(sizes) * batch_size_of(self._loader))
        return self._as_stream(stream, f"runs each rank's {self._name} as a presplit Stream")

    def _as_stream(self, stream: Stream, description: str) -> Choice:
        kind = stream._kind
        kind.restarts_if_changed, kind.sees_workers = True, False
        kind.may_use_samples_up = not (self._is_known or self._occasion.is_from_earlier_release)
        return Choice(stream, description, follows_real_rank=kind.presplit)

    def _dealt(self, begun: Iterator[Any] | None) -> Choice:
        """Without ``begun``, each pass starts its workers anew from our seeds, so that a resume can repeat it."""
        source = OwnLoader(self._own, self._common_length(), is_dealt=True, begun=begun)
        return Choice(source, f"runs {self._name} on each rank, with its batches {self._occasion.split}")

    def _own_loader(self, reason: str | None, begun: Iterator[Any] | None = None) -> Choice:
        remedy = f"If it does split itself by rank, pass PartitionedDDPStrategy(presplit=True). If not, pass {_STREAM}"
        if self._is_declared:
            remedy = (
                "To have each rank's share split among its workers, pass DataLoader(Stream(dataset, presplit=True))"
            )
        if self._has_init_fn:
            remedy += ", with no worker_init_fn that divides it"
        warning = reason and (
            f"The train loader's {self._name} is read just as under plain DDP, as if it were already split, because "
            f"{reason}. {remedy}."
        )
        source = OwnLoader(self._own, self._common_length(), is_dealt=False, begun=begun)
        description = f"runs each rank's {self._name} as it is"
        return Choice(source, description, warning, follows_real_rank=True)

    def _common_length(self) -> int | None:
        """Return the steps that the ranks' batches make between them."""
        if None in (lengths := self._team.gather(length_of(self._loader))):
            return None
        steps, rest = divmod(sum(lengths), len(lengths))  # type: ignore[arg-type]
        return steps + 1 if rest and not self._loader.drop_last else steps


def _is_the_same_on_all_workers(digests: list[bytes], workers: int) -> bool:
    """The workers take turns."""
    rounds = [digests[first : first + workers] for first in range(0, len(digests), workers)]
    return 1 < workers <= len(digests) and all(len(set(one_round)) == 1 for one_round in rounds)
