"""The Strategy's public face and its registered names. `upgrading` decides what becomes of each loader."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from lightning_distpart.arguments import flag, one_of, virtual_device_count, whole_number
from lightning_distpart.core.changes import DATA_CHANGE_POLICIES, OnDataChange
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.state import (
    is_running,
    trainer_of,
)
from lightning_distpart.trainer.namespaces import NAMESPACES
from lightning_distpart.trainer.resume.saver import PositionSaver
from lightning_distpart.trainer.supervisor import Supervisor
from lightning_distpart.trainer.upgrading.upgrader import UpgradeOptions, Upgrader
from lightning_distpart.trainer.virtual.devices import Auto
from lightning_distpart.workers.fetch import SEEDING_CHOICES, SeedSamples


class _Partitioning:
    """All that the strategy adds to a namespace's ``DDPStrategy``."""

    _virtual_devices: int | None = None
    _seed_model: Auto = "auto"
    _bitwise: Auto = "auto"

    def __init__(
        self,
        *,
        virtual_devices: int | None = None,
        seed: int | None = None,
        seed_model: Auto = "auto",
        bitwise: Auto = "auto",
        presplit: bool = False,
        seed_samples: SeedSamples = "auto",
        max_bad_samples: int = 0,
        on_data_change: OnDataChange = "raise",
        **ddp_arguments: Any,
    ) -> None:
        super().__init__(**ddp_arguments)
        self._virtual_devices = virtual_device_count(virtual_devices)
        self._seed_model = one_of("seed_model", seed_model, SEEDING_CHOICES)
        self._bitwise = one_of("bitwise", bitwise, SEEDING_CHOICES)
        self._seed = None if seed is None else whole_number("seed", seed)
        self._presplit = flag("presplit", presplit)
        self._loader_options = {
            "seed_samples": one_of("seed_samples", seed_samples, SEEDING_CHOICES),
            "max_bad_samples": whole_number("max_bad_samples", max_bad_samples, minimum=0),
            "on_data_change": one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES),
        }
        self._said: set[str] = set()

    def connect(self, model: Any) -> None:
        """Attach the model as ``DDPStrategy`` does, and prepare to upgrade the run's loaders. Lightning calls this.

        Args:
            model: The LightningModule.
        """
        super().connect(model)  # type: ignore[misc]
        if not is_running(trainer := trainer_of(model)):
            return
        run = Run.of(trainer)
        supervisor = run.find(Supervisor)  # of a PartitionedDataModule, which keeps the position itself
        if not supervisor:
            saver = PositionSaver.of(trainer)
            supervisor = Supervisor(run, saver.tracker if saver and saver.saves_position else None)
            if supervisor.tracker:
                supervisor.saver.saves_position = True
        supervisor.virtual.configure(self._virtual_devices, self._seed_model, self._bitwise)
        supervisor.guard.pads = True
        Upgrader(supervisor, UpgradeOptions(self._seed, self._presplit, self._loader_options, self._said))

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Write the checkpoint as ``DDPStrategy`` does. The position in the data is already in it.

        Args:
            checkpoint: The checkpoint's contents.
            *args: Passed on to ``DDPStrategy.save_checkpoint``, beginning with the file's path.
            **kwargs: Passed on to ``DDPStrategy.save_checkpoint``.
        """
        super().save_checkpoint(checkpoint, *args, **kwargs)  # type: ignore[misc]


class PartitionedDDPStrategy(_Partitioning, DDPStrategy):
    """A DDP strategy that gives a project's own DataLoaders exact evaluation, exact resume and seeded augmentation.

    It turns each DataLoader into a `PartitionedLoader`, and logs a line that says so. A loader that cannot safely be
    upgraded is left to Lightning, with a warning that says why.

    Importing `lightning_distpart` registers it as ``"ddp_partitioned"``, in ``lightning.pytorch`` and in
    ``pytorch_lightning``. The name takes the suffixes ``_spawn``, ``_fork`` or ``_notebook``, and then
    ``_find_unused_parameters_true`` or ``_false``. Use the class itself to set options.

    Args:
        virtual_devices: Train exactly as so many devices would, on any number of real ones up to it. Each real
            device takes the batches of several in turn, within what Lightning sees as one step. A loader's batch size
            is then for each virtual device.
        seed: The seed for shuffling and augmentation, which replaces a sampler's own. It defaults to the seed that rank
            0 gave to ``seed_everything``. Without that it is the checkpoint's, or else that of the loader's
            ``generator``, or else rank 0's ``torch.initial_seed()``.
        seed_model: Whether the generators that the model draws from, as for dropout, are seeded from the seed, the step
            and the rank or virtual device. ``"auto"`` does so with ``virtual_devices``. Without them it seeds each from
            its own earlier state, so that a resume is exact. False leaves them alone.
        bitwise: Whether the gradients are added in a fixed order, so that all device counts give the same bits: True,
            False or ``"auto"``, which means with ``virtual_devices``, wherever it can be done.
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
        ValueError: If an option has a value that is not allowed. When a fit starts, also if there are more devices
            than ``virtual_devices``, or the training loader cannot be split among so many.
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
            name = f"ddp_partitioned{launch}{suffix}"
            description = "DDP with lightning_distpart's loaders"
            registry.register(name, kind, description, override=True, start_method=start_method, **options)


for _namespace, _kind in zip(NAMESPACES, (PartitionedDDPStrategy, _ForPytorchLightning), strict=False):
    _register(_namespace.strategies.StrategyRegistry, _kind)
