"""The Strategy."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_distpart.arguments import flag, one_of, whole_number
from lightning_distpart.audit.dataset_checks import dataset_difference
from lightning_distpart.audit.probes import probe_loader
from lightning_distpart.errors import PartitionWarning, RankMismatchError
from lightning_distpart.loading.inspection import is_map_style, place_of
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.upgrade import draws_of, sampler_of, upgraded, why_not_upgraded
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.changes import DATA_CHANGE_POLICIES, OnDataChange
from lightning_distpart.runtime.fetch import SEEDING_CHOICES, SeedSamples
from lightning_distpart.runtime.source import AnySource, facts_of
from lightning_distpart.sources.samplers import Replayed
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.namespaces import NAMESPACES, EitherCallback
from lightning_distpart.trainer.resume import ProgressTracker
from lightning_distpart.trainer.saved import STATE_KEY, find_progress
from lightning_distpart.trainer.supervisor import Supervisor, lightning_seed


class PositionSaver(EitherCallback):
    """Puts the position into checkpoints. It stays with the Trainer, which can save one after the run."""

    def __init__(self, tracker: ProgressTracker) -> None:
        self._tracker = tracker

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if (progress := self._tracker.progress()) is not None and find_progress(checkpoint) is None:
            checkpoint[STATE_KEY] = {STATE_KEY: progress.to_dict()}


class _Partitioning:
    """All that the strategy adds to a namespace's ``DDPStrategy``."""

    def __init__(
        self,
        *,
        seed: int | None = None,
        presplit: bool = False,
        seed_samples: SeedSamples = "auto",
        on_data_change: OnDataChange = "raise",
        **ddp_arguments: Any,
    ) -> None:
        super().__init__(**ddp_arguments)
        self._seed = None if seed is None else whole_number("seed", seed)
        self._presplit = flag("presplit", presplit)
        self._loader_options = {
            "seed_samples": one_of("seed_samples", seed_samples, SEEDING_CHOICES),
            "on_data_change": one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES),
        }
        self._tracker: ProgressTracker | None = None
        self._supervisor: Supervisor | None = None
        self._said: set[str] = set()

    def connect(self, model: Any) -> None:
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
        internals.wrap_loader_preparation(self._supervisor.patches, trainer, self._prepare)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Write the checkpoint as ``DDPStrategy`` does. The position is already in it."""
        super().save_checkpoint(checkpoint, *args, **kwargs)  # type: ignore[misc]

    def _prepare(self, prepare: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        """Upgrade a loader before Lightning sees it. Lightning leaves ours alone, and treats any other as usual."""
        trainer = self.lightning_module.trainer  # type: ignore[attr-defined]
        if not isinstance(loader, PartitionedLoader):
            loader = self._upgrade(trainer, loader)
        if (facts := facts_of(loader)) and facts.tasks and loader.mode == "train" and self._supervisor:
            internals.find_unused_parameters(self._supervisor.patches, trainer)
        return prepare(loader, *args, **kwargs)

    def _upgrade(self, trainer: Trainer, loader: Any) -> Any:
        team, name = Team(trainer.world_size), internals.loader_prefix(trainer)
        rank, world_size = internals.data_parallel_rank(trainer)
        seeds, reasons = zip(
            *team.gather((lightning_seed(), why_not_upgraded(loader, world_size, training=name == "train"))),
            strict=True,
        )
        if reason := next(filter(None, reasons), None) or _why_not_shared(trainer, loader, team):
            return self._left_alone(trainer, loader, reason)
        with team.failing_together():
            ours = upgraded(
                loader,
                training=name == "train",
                presplit=self._presplit,
                epoch=trainer.current_epoch,
                seed=seeds[0] if self._seed is None else self._seed,
                rank=rank,
                world_size=world_size,
                **self._loader_options,
            )
            facts, schedule = ours.source._facts(), ours.sampler
            schedule.ledger.share_lines(self._said)
            if internals.overfits(trainer):
                schedule.replan(frozen=True)
            draws = draws_of(ours, trainer.current_epoch) if facts.follows_sampler else None
        kind = type(sampler_of(loader) if is_map_style(loader) else loader.dataset).__name__
        if any(theirs != draws for theirs in team.gather(draws)):
            reason = f"{kind} gives the ranks different indices from the same seed"
            if not internals.injects_samplers(trainer):
                return self._left_alone(trainer, loader, reason)
            raise RankMismatchError(
                f"The {name} loader's {reason}. Give it the same data on all ranks, and draw from the global "
                "generators or by set_epoch. If it splits by rank itself, set use_distributed_sampler=False."
            )
        if isinstance(loader.dataset, AnySource):
            installed = f"runs its {kind}"
        elif isinstance(ours.source, Replayed):
            installed = f"runs {kind} from one seed"
        else:
            installed = f"has {facts.name} in place of {kind}"
        split = f"split among {world_size} ranks{'' if schedule.training else ' without padding'}"
        schedule.ledger.say(f"ddp_partitioned: the {name} loader {installed}, {split}.", rank=rank)
        return ours

    def _left_alone(self, trainer: Trainer, loader: Any, reason: str) -> Any:
        message = (
            f"The {internals.loader_prefix(trainer)} loader is left to Lightning, because {reason}. "
            "It gets no exact evaluation, resume or seeded augmentation."
        )
        if trainer.is_global_zero and message not in self._said:
            self._said.add(message)
            warnings.warn(message, PartitionWarning, stacklevel=2)
        return loader


def _why_not_shared(trainer: Trainer, loader: Any, team: Team) -> str | None:
    """A user who has turned Lightning's samplers off may have given each rank data of its own."""
    declared = any(team.gather(not is_map_style(loader) or place_of(sampler_of(loader)) is not None))
    if declared or internals.injects_samplers(trainer) or team.is_alone:
        return None
    difference = dataset_difference(team.gather(probe_loader(loader, keyed=True)[0]))
    return difference and f"the ranks have different datasets ({difference})"


class PartitionedDDPStrategy(_Partitioning, DDPStrategy):
    """DDP that turns a project's own DataLoaders into `PartitionedLoader`s: exact evaluation, resume and seeding.

    It is registered as ``"ddp_partitioned"``, in ``lightning.pytorch`` and in ``pytorch_lightning``.

    Args:
        seed: Defaults to the seed that rank 0 gave to ``seed_everything``, else 0.
        presplit: Whether the project's ``IterableDataset``s already yield only this rank's share.
        seed_samples, on_data_change: As for `PartitionedDataModule`.
        ddp_arguments: Those of ``DDPStrategy``.
    """

    @staticmethod
    def for_pytorch_lightning(**arguments: Any) -> Any:
        """Return the strategy for a Trainer from the ``pytorch_lightning`` package, whose classes are other ones."""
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
