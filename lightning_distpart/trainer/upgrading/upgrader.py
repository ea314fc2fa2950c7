"""The Strategy's part in a run: it replaces each of the project's DataLoaders, or leaves it to Lightning."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_distpart.core.source import AnySource, Source, facts_of
from lightning_distpart.errors import warn
from lightning_distpart.loading.inspection import is_map_style, is_over_a_stream
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.upgrade import (
    options_not_kept,
    own_seed_of,
    pairing_of,
    says_it_splits_by_rank,
    upgraded,
    why_not_upgraded,
)
from lightning_distpart.order.steps import Padding
from lightning_distpart.sources.adapters.own_loader import OwnLoader
from lightning_distpart.sources.bare import as_source
from lightning_distpart.trainer.hooks.reads import Reads
from lightning_distpart.trainer.hooks.run import Feature
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import injects_samplers, overfits
from lightning_distpart.trainer.internals.state import data_parallel_rank, find_unused_parameters
from lightning_distpart.trainer.internals.training import set_training_lengths, set_validation_lengths
from lightning_distpart.trainer.resume.tracker import repeat_epoch_start
from lightning_distpart.trainer.supervisor import Supervisor
from lightning_distpart.trainer.upgrading.choice import LeftAlone, Occasion, leave_alone_if, on_all_ranks
from lightning_distpart.trainer.upgrading.common_end import end_together
from lightning_distpart.trainer.upgrading.following import follow_samplers
from lightning_distpart.trainer.upgrading.indexed import choose_for_dataset
from lightning_distpart.trainer.upgrading.streams import StreamChooser

_ONLY_ON_REAL_DEVICES = (
    "The train loader takes its share from the real rank, so virtual_devices cannot give this run on fewer devices."
)


@dataclass
class UpgradeOptions:
    """The Strategy's options, and what it has said in its runs so far."""

    seed: int | None
    presplit: bool
    of_loader: dict[str, Any]
    """Arguments for each `PartitionedLoader`."""
    said: set[str]


class Upgrader(Feature):
    """All ranks make each of its decisions together."""

    order = Order.UPGRADING

    def __init__(self, supervisor: Supervisor, options: UpgradeOptions) -> None:
        super().__init__(supervisor.run)
        self._supervisor = supervisor
        self._options = options
        self._is_tolerant = bool(options.of_loader.get("max_bad_samples"))
        self._begin_stage()

    def _begin_stage(self) -> None:
        self._upgraded: list[Any] = []
        """The loaders that have been upgraded since Lightning last asked for some."""
        self._order_seeds: dict[object, int] = {}
        """Theirs, by `pairing_of`."""
        self._left_alone: list[Any] = []

    def around_prepare_loader(self, prepare: Callable[..., Any], original: Any, *args: Any, **kwargs: Any) -> Any:
        """Upgrade a loader before Lightning sees it. Lightning leaves ours alone, and treats any other as usual."""
        training = self.stage == "train"
        devices = self._supervisor.virtual.wanted if training else None
        loader = original
        if not isinstance(loader, PartitionedLoader):
            try:
                loader = self._upgrade(original, training, devices)
            except LeftAlone as reason:
                self._leave_alone(original, training, devices, reason)
        if training and (facts := facts_of(loader)) and facts.tasks:
            find_unused_parameters(self.trainer, self.run.cleanup)
        prepared = prepare(loader, *args, **kwargs)
        if loader is not original:  # only now, because Lightning rebuilds a loader for predict
            prepared._stand_in_for(original)
        return prepared

    def on_loaders_ready(self, reads: Reads) -> None:
        trainer = self.trainer
        if self._supervisor.tracker and self.stage == "val":
            set_validation_lengths(trainer, follow_samplers(trainer, reads.loaders))
        if self._left_alone and self.stage == "train" and trainer.world_size > 1:
            is_trusted = self._options.presplit or not injects_samplers(trainer) or trainer.ckpt_path
            must_differ = not is_trusted and any(map(is_over_a_stream, self._left_alone))
            end_together(trainer, reads, self._warn, must_differ=must_differ)
        self._begin_stage()

    def around_epoch_reset(self, reset: Callable[[], None]) -> None:
        trainer = self.trainer
        tracker = self._supervisor.tracker
        is_resumed = tracker is not None and tracker.resumes_inside_epoch()
        if lengths := follow_samplers(trainer, trainer.train_dataloader, keeps_lengths=is_resumed):
            set_training_lengths(trainer, lengths)
            repeat_epoch_start(trainer)  # so that the progress bar has the new length
        reset()

    def _leave_alone(self, loader: Any, training: bool, devices: int | None, reason: LeftAlone) -> None:
        if devices not in (None, self.trainer.world_size):
            raise ValueError(
                f"virtual_devices={devices} needs a train loader that can be split among so many, but {reason}. "
                f"Use {devices} devices, or leave virtual_devices out."
            ) from None
        is_expected = self._options.presplit and not training and is_over_a_stream(loader)
        if self._is_tolerant or not is_expected:
            self._warn(
                f"The {self.stage} loader is left to Lightning, because {reason}. "
                "It gets no exact evaluation, resume or seeded augmentation, and max_bad_samples does not apply to it."
            )
        if devices:
            self._warn(_ONLY_ON_REAL_DEVICES)
        self._left_alone.append(loader)

    def _upgrade(self, loader: Any, training: bool, devices: int | None) -> PartitionedLoader:
        team = self.team
        stage = self.stage
        tracker = self._supervisor.tracker
        rank, world_size = data_parallel_rank(self.trainer)
        leave_alone_if(team, why_not_upgraded(loader, world_size, stage))
        stands_for_others = devices not in (None, world_size)
        if stands_for_others and says_it_splits_by_rank(loader):  # one rank has no other to compare with
            raise LeftAlone("it takes its share from the real rank")
        occasion = self._occasion(loader, training, world_size, devices)
        source = self._choose(loader, occasion)
        follows_real_rank = not source.is_dealt if isinstance(source, OwnLoader) else source._facts().presplit
        if stands_for_others and follows_real_rank:
            raise LeftAlone("its stream takes its share from the real rank, or is not seen to be the same on all ranks")

        options = dict(self._options.of_loader, seed=occasion.seed, rank=rank, world_size=world_size)
        if is_over_a_stream(loader) and options["on_data_change"] == "raise":
            options["on_data_change"] = "restart"  # as plain DDP does, where the saved position is of no use
        make = partial(upgraded, loader, source, stage, virtual_devices=devices, **options)
        if isinstance(loader.dataset, AnySource):  # Lightning could not run it
            with team.failing_together():
                ours = make()
        else:
            ours = on_all_ranks(team, make)
        self._upgraded.append(loader)

        schedule = ours.sampler
        if tracker and occasion.is_from_earlier_release:  # other padding would change its steps
            schedule.replan(pads=tracker.pads)
        if overfits(self.trainer):
            schedule.replan(frozen=True)
        schedule.ledger.share_lines(self._options.said)
        schedule.ledger.say(f"ddp_partitioned: the {stage} loader runs {source!r}.")
        for sentence in options_not_kept(loader):
            schedule.ledger.say(f"ddp_partitioned: the {stage} loader's {sentence}.")
        if devices and world_size > 1 and follows_real_rank and not self._options.presplit:
            self._warn(_ONLY_ON_REAL_DEVICES)
        return ours

    def _occasion(self, loader: Any, training: bool, world_size: int, virtual_devices: int | None) -> Occasion:
        seeds = self._supervisor.seeds
        tracker = self._supervisor.tracker if training else None
        number = len(self._upgraded)
        seeds.agree()
        own_seed, pairing = self.team.from_first((own_seed_of(loader), pairing_of(loader, self._upgraded)))
        seed = seeds.of_loader(number, training=training, given=self._options.seed, own=own_seed)
        saved, saved_sampler = tracker.loaded_position(number) if tracker else (None, None)
        return Occasion(
            trainer=self.trainer,
            team=self.team,
            training=training,
            world_size=world_size,
            virtual_devices=virtual_devices,
            seed=seed,
            order_seed=self._order_seeds.setdefault(pairing, seed) if pairing else seed,
            saved=saved,
            saved_sampler=saved_sampler,
            is_from_earlier_release=tracker is not None and tracker.pads not in (None, Padding.EQUAL),
            tolerant=self._is_tolerant,
        )

    def _choose(self, loader: Any, occasion: Occasion) -> Source:
        if isinstance(loader.dataset, AnySource):
            return as_source(loader.dataset)
        if not is_map_style(loader):
            return StreamChooser(loader, occasion, self._options.presplit, self._warn).choose()
        # Until the new training loader is ready, the Trainer has the one that it replaces.
        replaced = getattr(self.trainer.train_dataloader, "source", None) if occasion.training else None
        return choose_for_dataset(loader, occasion, getattr(replaced, "replay", None))

    def _warn(self, message: str) -> None:
        if message not in self._options.said:
            self._options.said.add(message)
            warn(message, rank=self.trainer.global_rank)
