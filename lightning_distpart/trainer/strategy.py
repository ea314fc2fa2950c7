"""The Strategy."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_distpart.arguments import flag, one_of, virtual_device_count, whole_number
from lightning_distpart.errors import PartitionWarning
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
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.changes import DATA_CHANGE_POLICIES, OnDataChange
from lightning_distpart.runtime.fetch import SEEDING_CHOICES, SeedSamples
from lightning_distpart.runtime.ranks import require_divisible
from lightning_distpart.runtime.source import AnySource, facts_of
from lightning_distpart.sources.bare import as_source
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.namespaces import NAMESPACES, EitherCallback
from lightning_distpart.trainer.resume import ProgressTracker
from lightning_distpart.trainer.saved import STATE_KEY, find_progress
from lightning_distpart.trainer.supervisor import Supervisor
from lightning_distpart.trainer.upgrading.choice import Choice, LeftAlone, Occasion, on_all_ranks
from lightning_distpart.trainer.upgrading.common_end import CommonEnd
from lightning_distpart.trainer.upgrading.indexed import choose_for_dataset
from lightning_distpart.trainer.upgrading.streams import StreamChooser
from lightning_distpart.trainer.virtual.run import SeedModel

_ONLY_ON_REAL_DEVICES = (
    "The train loader takes its share from the real rank, so virtual_devices cannot give this run on fewer devices."
)


class PositionSaver(EitherCallback):
    """Puts the position into checkpoints. It stays with the Trainer, which can save one after the run."""

    def __init__(self, tracker: ProgressTracker) -> None:
        self._tracker = tracker

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (progress := self._tracker.progress()) is not None and find_progress(checkpoint) is None:
            checkpoint[STATE_KEY] = {STATE_KEY: progress.to_dict()}
            internals.drop_loader_states(checkpoint)  # they are not used, and plain DDP could not load them


class _Partitioning:
    """All that the strategy adds to a namespace's ``DDPStrategy``."""

    _is_tolerant = False

    def __init__(
        self,
        *,
        virtual_devices: int | None = None,
        seed: int | None = None,
        seed_model: SeedModel = "auto",
        presplit: bool = False,
        seed_samples: SeedSamples = "auto",
        max_bad_samples: int = 0,
        on_data_change: OnDataChange = "raise",
        **ddp_arguments: Any,
    ) -> None:
        super().__init__(**ddp_arguments)
        self._seed = None if seed is None else whole_number("seed", seed)
        self._virtual_devices = virtual_device_count(virtual_devices)
        self._seed_model = one_of("seed_model", seed_model, SEEDING_CHOICES)
        self._presplit = flag("presplit", presplit)
        self._loader_options = {
            "seed_samples": one_of("seed_samples", seed_samples, SEEDING_CHOICES),
            "max_bad_samples": whole_number("max_bad_samples", max_bad_samples, minimum=0),
            "on_data_change": one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES),
        }
        self._is_tolerant = max_bad_samples > 0
        self._tracker: ProgressTracker | None = None
        self._supervisor: Supervisor | None = None
        self._of_stage: list[Any] = []
        """The loaders that have been upgraded since Lightning last asked for some."""
        self._order_seeds: dict[object, int] = {}
        """Theirs, by `pairing_of`."""
        self._common_end: CommonEnd | None = None
        self._said: set[str] = set()

    def connect(self, model: Any) -> None:
        """Attach the model as ``DDPStrategy`` does, and prepare to upgrade the run's loaders. Lightning calls this.

        Args:
            model: The LightningModule.
        """
        super().connect(model)  # type: ignore[misc]
        if not internals.is_running(trainer := internals.trainer_of(model)):
            return
        # A PartitionedDataModule has brought one already, and keeps the position itself.
        supervisor = next((c for c in internals.callbacks_of(trainer) if isinstance(c, Supervisor)), None)
        fitting = internals.entry_point(trainer) == "fit"
        if fitting and not (supervisor is None and self._tracker and self._tracker.follows(trainer)):
            self._tracker = ProgressTracker(trainer) if supervisor is None else None
        self._supervisor = supervisor or Supervisor(trainer, self._tracker if fitting else None)
        callbacks = [other for other in internals.callbacks_of(trainer) if not isinstance(other, PositionSaver)]
        if self._tracker is not None:
            callbacks.insert(1, PositionSaver(self._tracker))  # just after the supervisor
        internals.set_callbacks(trainer, callbacks)
        self._supervisor.virtual.configure(self._virtual_devices, self._seed_model)
        self._supervisor.pad_where_ranks_sync()
        self._end_stage(None)
        internals.on_loaders_ready(self._supervisor.patches, trainer, self._end_stage)
        self._common_end = CommonEnd(trainer, self._supervisor.patches, partial(self._warn, trainer))
        internals.wrap_loader_preparation(self._supervisor.patches, trainer, self._prepare)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Write the checkpoint as ``DDPStrategy`` does. The position in the data is already in it.

        Args:
            checkpoint: The checkpoint's contents.
            *args: Passed on to ``DDPStrategy.save_checkpoint``, beginning with the file's path.
            **kwargs: Passed on to ``DDPStrategy.save_checkpoint``.
        """
        super().save_checkpoint(checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _prepare(self, prepare: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Upgrade a loader before Lightning sees it. Lightning leaves ours alone, and treats any other as usual."""
        trainer, original = self.lightning_module.trainer, loader  # type: ignore[attr-defined]
        if not isinstance(loader, PartitionedLoader):
            try:
                loader = self._upgrade(trainer, original)
            except LeftAlone as reason:
                self._leave_alone(trainer, original, reason)
        if (facts := facts_of(loader)) and facts.tasks and loader.mode == "train" and self._supervisor:
            internals.find_unused_parameters(self._supervisor.patches, trainer)
        prepared = prepare(loader, *args, **kwargs)
        if loader is not original:  # only now, because Lightning rebuilds a loader for predict
            prepared._stand_in_for(original)
        return prepared

    def _leave_alone(self, trainer: Trainer, loader: Any, reason: LeftAlone) -> None:
        stage = internals.loader_prefix(trainer)
        if (devices := self._devices_to_stand_for(trainer)) not in (None, trainer.world_size):
            raise ValueError(
                f"virtual_devices={devices} needs a train loader that can be split among so many, but {reason}. "
                f"Use {devices} devices, or leave virtual_devices out."
            ) from None
        tolerance = " max_bad_samples does not apply to it." if self._is_tolerant else ""
        if tolerance or not reason.is_expected:
            self._warn(
                trainer,
                f"The {stage} loader is left to Lightning, because {reason}. "
                f"It gets no exact evaluation, resume or seeded augmentation.{tolerance}",
            )
        if devices is not None:
            self._warn(trainer, _ONLY_ON_REAL_DEVICES)
        if stage == "train" and self._common_end is not None:
            is_trusted = self._presplit or not internals.injects_samplers(trainer) or trainer.ckpt_path is not None
            self._common_end.require(type(loader).__name__ if is_over_a_stream(loader) and not is_trusted else None)

    def _end_stage(self, _: object) -> None:
        self._of_stage, self._order_seeds = [], {}

    def _devices_to_stand_for(self, trainer: Trainer) -> int | None:
        is_training = internals.loader_prefix(trainer) == "train"
        return self._supervisor.virtual.wanted if self._supervisor and is_training else None

    def _upgrade(self, trainer: Trainer, loader: Any) -> PartitionedLoader:
        team, stage = Team(trainer.world_size), internals.loader_prefix(trainer)
        rank, world_size = internals.data_parallel_rank(trainer)
        if devices := self._devices_to_stand_for(trainer):
            require_divisible(devices, world_size)
        if reason := next(filter(None, team.gather(why_not_upgraded(loader, world_size, stage))), None):
            raise LeftAlone(reason)
        stands_for_others = devices not in (None, world_size)
        if stands_for_others and says_it_splits_by_rank(loader):  # one rank has no other to compare with
            raise LeftAlone("it takes its share from the real rank")
        occasion = self._occasion(trainer, loader, devices)
        choice = self._choose(loader, occasion)
        if stands_for_others and choice.follows_real_rank:
            raise LeftAlone("its stream takes its share from the real rank, or is not seen to be the same on all ranks")
        options: dict[str, Any] = {
            "seed": occasion.seed,
            "rank": rank,
            "world_size": world_size,
            **self._loader_options,
        }
        if is_over_a_stream(loader) and options["on_data_change"] == "raise":
            options["on_data_change"] = "restart"  # as plain DDP does, where the saved position is of no use
        make = partial(upgraded, loader, choice.source, stage, virtual_devices=devices, **options)
        if isinstance(loader.dataset, AnySource):  # Lightning could not run it
            with team.failing_together():
                ours = make()
        else:
            ours = on_all_ranks(team, make)
        self._of_stage.append(loader)
        ours.sampler.ledger.share_lines(self._said)
        if occasion.is_from_earlier_release and self._supervisor:
            ours.sampler.replan(pads=self._supervisor.saved_padding())
        if internals.overfits(trainer):
            ours.sampler.replan(frozen=True)
        ours.sampler.ledger.say(f"ddp_partitioned: the {stage} loader {choice.description}.", rank=rank)
        for sentence in options_not_kept(loader):
            ours.sampler.ledger.say(f"ddp_partitioned: the {stage} loader's {sentence}.", rank=rank)
        if devices and world_size > 1 and choice.follows_real_rank and not self._presplit:
            self._warn(trainer, _ONLY_ON_REAL_DEVICES)
        if choice.warning:
            self._warn(trainer, choice.warning)
        return ours

    def _occasion(self, trainer: Trainer, loader: Any, virtual_devices: int | None) -> Occasion:
        assert self._supervisor is not None
        supervisor, number = self._supervisor, len(self._of_stage)
        team, stage = Team(trainer.world_size), internals.loader_prefix(trainer)
        supervisor.seeds.agree()
        own_seed, pairing = team.gather((own_seed_of(loader), pairing_of(loader, self._of_stage)))[0]
        seed = supervisor.seeds.of_loader(number, training=stage == "train", given=self._seed, own=own_seed)
        saved, saved_sampler = supervisor.loaded_position(number) if stage == "train" else (None, None)
        return Occasion(
            trainer=trainer,
            team=team,
            stage=stage,
            world_size=internals.data_parallel_rank(trainer)[1],
            virtual_devices=virtual_devices,
            seed=seed,
            order_seed=seed if pairing is None else self._order_seeds.setdefault(pairing, seed),
            saved=saved,
            saved_sampler=saved_sampler,
            is_from_earlier_release=stage == "train" and supervisor.saved_padding() not in (None, Padding.EQUAL),
            tolerant=self._is_tolerant,
        )

    def _choose(self, loader: Any, occasion: Occasion) -> Choice:
        if isinstance(loader.dataset, AnySource):
            return Choice(as_source(loader.dataset), f"runs its {type(loader.dataset).__name__}, {occasion.split}")
        if not is_map_style(loader):
            return StreamChooser(loader, occasion, self._presplit).choose()
        # Until the new training loader is ready, the Trainer has the one that it replaces.
        replaced = getattr(occasion.trainer.train_dataloader, "source", None) if occasion.training else None
        return choose_for_dataset(loader, occasion, getattr(replaced, "replay", None))

    def _warn(self, trainer: Trainer, message: str) -> None:
        if trainer.is_global_zero and message not in self._said:
            self._said.add(message)
            warnings.warn(message, PartitionWarning, stacklevel=2)


class PartitionedDDPStrategy(_Partitioning, DDPStrategy):
    """A DDP strategy that gives a project's own DataLoaders exact evaluation, exact resume and seeded augmentation.

    It turns each DataLoader into a `PartitionedLoader`, and logs a line that says so. A loader that cannot safely be
    upgraded is left to Lightning, with a warning that says why.

    Importing `lightning_distpart` registers it as ``"ddp_partitioned"``, in ``lightning.pytorch`` and in
    ``pytorch_lightning``. The name takes the suffixes ``_spawn``, ``_fork`` or ``_notebook``, and then
    ``_find_unused_parameters_true`` or ``_false``. Use the class itself to set options.

    Args:
        virtual_devices: Train exactly as so many devices would, on any number of real ones that divides it. Each real
            device takes the batches of several in turn, and accumulates their gradients. A loader's batch size is then
            for each virtual device.
        seed: The seed for shuffling and augmentation, which replaces a sampler's own. It defaults to the seed that rank
            0 gave to ``seed_everything``. Without that it is the checkpoint's, or else that of the loader's
            ``generator``, or else rank 0's ``torch.initial_seed()``.
        seed_model: Whether the generators that the model draws from, as for dropout, are seeded before each training
            batch: True, False or ``"auto"``, which means only with ``virtual_devices``.
        presplit: Whether each ``IterableDataset`` of the project already yields only this rank's share. Without it, one
            that is not seen to be the same on all ranks is read as under plain DDP, with a warning.
        seed_samples: Whether the global generators of torch, NumPy and ``random`` are seeded for each sample: True,
            False or ``"auto"``. ``"auto"`` does so, but seeds a dataset with a batched ``__getitems__`` once for each
            batch.
        max_bad_samples: How many different samples of each upgraded loader may raise an exception before the run stops.
            Training takes another in the place of each, and evaluation leaves it out.
        on_data_change: What a resume in the middle of an epoch does if the data or the seed has changed: ``"raise"``,
            ``"restart"`` the epoch, or ``"warn"`` and go on from the same position.
        **ddp_arguments: The arguments of ``DDPStrategy``, such as ``timeout`` or ``find_unused_parameters``.

    Raises:
        ValueError: If an option has a value that is not allowed. When a fit starts, also if the devices do not divide
            ``virtual_devices``, or the training loader cannot be split among so many.
        RankMismatchError: During a run, on all ranks, if data that should be the same on all of them differs.
        ResumeError: When a fit resumes, if the checkpoint's position is damaged or does not fit the data.

    Examples:
        Choose it by name, and then call ``trainer.fit(model, train_loader, val_loader)`` as before:

        >>> import lightning as L
        >>> from lightning_distpart import PartitionedDDPStrategy
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1, strategy="ddp_partitioned",
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> type(trainer.strategy).__name__
        'PartitionedDDPStrategy'

        To set options, give the Trainer an instance as its ``strategy``:

        >>> strategy = PartitionedDDPStrategy(virtual_devices=8, max_bad_samples=10, find_unused_parameters=True)
    """

    @staticmethod
    def for_pytorch_lightning(**arguments: Any) -> Any:
        """Return the strategy for a Trainer from the ``pytorch_lightning`` package, which has classes of its own.

        Args:
            **arguments: The arguments of `PartitionedDDPStrategy`.

        Returns:
            The same strategy, built on the ``DDPStrategy`` of ``pytorch_lightning``.
        """
        return _ForPytorchLightning(**arguments)


class _ForPytorchLightning(_Partitioning, NAMESPACES[-1].strategies.DDPStrategy):  # type: ignore[misc,name-defined]
    """The same strategy on the other namespace's base."""


def _register(registry: Any, kind: type) -> None:
    for launch, start_method in {"": "popen", "_spawn": "spawn", "_fork": "fork", "_notebook": "fork"}.items():
        for suffix, options in {
            "": {},
            "_find_unused_parameters_true": {"find_unused_parameters": True},
            "_find_unused_parameters_false": {"find_unused_parameters": False},
        }.items():
            name, description = f"ddp_partitioned{launch}{suffix}", "DDP with lightning_distpart's loaders"
            registry.register(name, kind, description, override=True, start_method=start_method, **options)


for _namespace, _kind in zip(NAMESPACES, (PartitionedDDPStrategy, _ForPytorchLightning), strict=False):
    _register(_namespace.strategies.StrategyRegistry, _kind)
