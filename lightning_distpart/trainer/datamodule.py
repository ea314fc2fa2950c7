"""The DataModule."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.arguments import check_batch_sizes, flag, function, one_of, virtual_device_count, whole_number
from lightning_distpart.loading.loader import PartitionedLoader, PredictionLoader
from lightning_distpart.runtime.activity import Activity
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.changes import DATA_CHANGE_POLICIES, OnDataChange
from lightning_distpart.runtime.fetch import SEEDING_CHOICES, SeedSamples
from lightning_distpart.runtime.ranks import require_divisible
from lightning_distpart.runtime.source import Source
from lightning_distpart.runtime.state import SavedState
from lightning_distpart.sources.bare import as_source
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.driver import TrainerDriver
from lightning_distpart.trainer.loaders import flatten, for_each_source, single_source
from lightning_distpart.trainer.namespaces import EitherDataModule
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.resume import ProgressTracker
from lightning_distpart.trainer.same_data import SAME_DATA_REMEDY
from lightning_distpart.trainer.saved import STATE_KEY, Progress
from lightning_distpart.trainer.seeds import RunSeeds, lightning_seed
from lightning_distpart.trainer.supervisor import Supervisor
from lightning_distpart.trainer.virtual.run import SeedModel, VirtualRun

_SPLITS_USED = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class PartitionedDataModule(EitherDataModule):
    """A DataModule that gives each rank its share of the same global batches, with exact evaluation and exact resume.

    A global batch is the batches of all ranks together. Evaluation scores each sample once, with no padding.
    Checkpoints hold the position in the data, so ``fit(ckpt_path=...)`` goes on with the batches of an unbroken run.

    It needs no callback and no special strategy. A subclass may assign ``self.train`` and the others in ``setup``, and
    need not call ``super()`` in any hook.

    Args:
        train: A source, such as `Balanced` or `Stream`. A bare dataset means `Uniform`, or `Stream` if it is an
            ``IterableDataset``.
        val: The validation data: a dataset, or a source that gives each sample once. A dict of them gives several
            loaders, and so does a list of sources or ``Dataset`` objects. Any other list is a list of samples.
        test: The test data, in the same forms as ``val``.
        predict: The data for prediction, in the same forms as ``val``.
        batch_size: The samples in each device's training batch. Give this or ``global_batch_size``. `Bucketed` needs
            neither.
        global_batch_size: The samples in one ``training_step`` over all data-parallel ranks, before any gradient
            accumulation. The number of ranks must divide it. Give this for the same global batches at any device count.
        eval_batch_size: The samples in each device's evaluation batch. It defaults to training's.
        virtual_devices: Train exactly as so many devices would, on any number of real ones that divides it. Each real
            device takes the batches of several in turn, and accumulates their gradients. ``batch_size`` is then for
            each virtual device.
        seed: The seed for shuffling and augmentation. It defaults to the seed that rank 0 gave to ``seed_everything``.
            Without that it is the checkpoint's, or else rank 0's ``torch.initial_seed()``.
        seed_model: Whether the generators that the model draws from, as for dropout, are seeded before each training
            batch: True, False or ``"auto"``, which means only with ``virtual_devices``. They are seeded from the seed,
            the step and the rank or virtual device.
        drop_last: Whether training leaves out the samples that do not fill a last global batch. If False, the last
            batch is shorter, and a sample is repeated only for a rank that would have none.
        num_workers: The number of worker processes for each loader on each rank. With 0, the rank itself reads.
        collate_fn: A function that turns a list of samples into a batch. The default is PyTorch's.
        eval_collate_fn: The same for validation, testing and prediction. It defaults to ``collate_fn``.
        seed_samples: Whether the global generators of torch, NumPy and ``random`` are seeded for each sample, so that
            augmentation is the same with any devices and workers: True, False or ``"auto"``. ``"auto"`` does so, but
            seeds a dataset with a batched ``__getitems__`` once for each batch.
        max_bad_samples: How many different samples of each loader may raise an exception in ``__getitem__`` or
            ``transform`` before the run stops. Training takes another in the place of each, and evaluation leaves it
            out.
        on_data_change: What a resume in the middle of an epoch does if the data or the seed has changed: ``"raise"``,
            ``"restart"`` the epoch, or ``"warn"`` and go on from the same position.
        persistent_workers: Whether workers stay alive between epochs, as for ``DataLoader``.
        pin_memory: Whether batches are put into pinned memory, as for ``DataLoader``.
        prefetch_factor: How many batches each worker loads ahead, as for ``DataLoader``.
        timeout: The seconds to wait for a worker's batch, or 0 for no limit, as for ``DataLoader``.
        worker_init_fn: A function that each worker calls with its id when it starts, as for ``DataLoader``.
        multiprocessing_context: How workers are started, such as ``"spawn"``, as for ``DataLoader``.

    Attributes:
        train: The training data. Every other argument is kept as an attribute of its own name too.

    Raises:
        TypeError: If the data is not a dataset or a source. For a DataLoader, pass its ``dataset``.
        ValueError: If both batch sizes are given, an option for workers is given without workers, or evaluation data is
            a source that draws at random. When a run starts, also if its data or batch size is missing, or the devices
            do not divide ``global_batch_size`` or ``virtual_devices``.
        RankMismatchError: When a run starts, on all ranks, if their data or settings differ.
        ResumeError: When a fit resumes, if the checkpoint's position is damaged or does not fit the data.

    Examples:
        >>> import lightning as L
        >>> import torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_distpart import PartitionedDataModule
        >>> data = PartitionedDataModule(train=torch.randn(100, 32), val=torch.randn(21, 32), global_batch_size=20)
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1, max_epochs=2,
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(BoringModel(), data)
        >>> trainer.global_step  # the same on 2 or 4 devices
        10
    """

    # For an object that an earlier release pickled.
    virtual_devices: int | None = None
    seed_model: SeedModel = "auto"
    max_bad_samples = 0
    __virtual: VirtualRun | None = None
    __seeds: RunSeeds | None = None
    __is_set_up = False

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        virtual_devices: int | None = None,
        seed: int | None = None,
        seed_model: SeedModel = "auto",
        drop_last: bool = True,
        num_workers: int = 0,
        collate_fn: Callable[..., Any] | None = None,
        eval_collate_fn: Callable[..., Any] | None = None,
        seed_samples: SeedSamples = "auto",
        max_bad_samples: int = 0,
        on_data_change: OnDataChange = "raise",
        persistent_workers: bool = False,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        super().__init__()
        check_batch_sizes(batch_size, global_batch_size)
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self.batch_size, self.global_batch_size = batch_size, global_batch_size
        self.eval_batch_size = (
            None if eval_batch_size is None else whole_number("eval_batch_size", eval_batch_size, minimum=1)
        )
        self.seed = None if seed is None else whole_number("seed", seed)
        self.virtual_devices = virtual_device_count(virtual_devices)
        self.seed_model = one_of("seed_model", seed_model, SEEDING_CHOICES)
        self.drop_last = flag("drop_last", drop_last)
        self.collate_fn, self.eval_collate_fn = collate_fn, eval_collate_fn
        self.seed_samples = one_of("seed_samples", seed_samples, SEEDING_CHOICES)
        self.max_bad_samples = whole_number("max_bad_samples", max_bad_samples, minimum=0)
        self.on_data_change = one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES)
        self.num_workers = whole_number("num_workers", num_workers, minimum=0)
        self.persistent_workers, self.pin_memory = persistent_workers, pin_memory
        self.prefetch_factor, self.timeout = prefetch_factor, timeout
        self.worker_init_fn, self.multiprocessing_context = worker_init_fn, multiprocessing_context

        for name in ("collate_fn", "eval_collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None:
                function(name, getattr(self, name))
        for name in ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"):
            if getattr(self, name) and not num_workers:
                raise ValueError(f"{name}={getattr(self, name)!r} needs workers. Set num_workers to 1 or more.")

        # Name-mangled, so that a subclass's own attributes cannot collide with them.
        self.__tracker: ProgressTracker | None = None
        self.__loaded: Progress | None = None
        self.__loader_without_trainer: PartitionedLoader | None = None
        self.__patches: Patches | None = None
        self.__logged: set[str] = set()
        self.__check_given_data()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keep the position in the checkpoint when a subclass has a ``state_dict`` of its own."""
        super().__init_subclass__(**kwargs)
        own_state = cls.state_dict
        if own_state is not PartitionedDataModule.state_dict:

            @functools.wraps(own_state)
            def state_dict(self: PartitionedDataModule) -> dict[str, Any]:
                return {**(own_state(self) or {}), **PartitionedDataModule.state_dict(self)}

            cls.state_dict = state_dict  # type: ignore[method-assign]

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that uses this DataModule, or None. Lightning sets it when a run begins."""
        return self.__trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Lightning assigns this in each process as a run begins. Unlike a hook, a subclass cannot override it away.
        self.__trainer = trainer
        if trainer is not None and internals.is_running(trainer):
            self.__join_run(trainer)

    def train_dataloader(self) -> Any:
        """Build this rank's training loader.

        Returns:
            A `PartitionedLoader` over ``train``.

        Raises:
            ValueError: If there is no training data.
        """
        try:
            loader = self.__training_loader()
        except ValueError:  # there is no train data, or its batches do not fit these devices
            if self.__is_asked_only_for_a_size():
                return []
            raise
        if self.trainer is None:
            if self.__loaded is not None:
                loader.load_state_dict(self.__loaded.to_dict())
            self.__loader_without_trainer = loader
        return loader

    def val_dataloader(self) -> Any:
        """Build this rank's validation loaders.

        Returns:
            A `PartitionedLoader` over ``val``, or a list or dict of them. Without validation data, an empty list.

        Raises:
            ValueError: Under ``trainer.validate``, if there is no validation data.
        """
        return self.__evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        """Build this rank's test loaders.

        Returns:
            A `PartitionedLoader` over ``test``, or a list or dict of them.

        Raises:
            ValueError: If there is no test data.
        """
        return self.__evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        """Build this rank's loaders for prediction.

        Returns:
            A `PartitionedLoader` over ``predict``, or a list or dict of them.

        Raises:
            ValueError: If there is no data for prediction.
        """
        return self.__evaluation_loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the training data at the last optimiser step. Lightning saves it in checkpoints.

        If a subclass has a ``state_dict`` of its own, the position is added to that.

        Returns:
            A dict of a few plain values, the same on all ranks. It is empty while there is no position to save.
        """
        progress = self.__loaded if self.__tracker is None else self.__tracker.progress()
        if self.trainer is None and (loader := self.__loader_without_trainer) is not None:
            progress = Progress(SavedState.from_dict(loader.state_dict()), total_batches=0)
        return {} if progress is None else {STATE_KEY: progress.to_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a position for use without a Trainer. The next `train_dataloader` goes on from it.

        A Trainer takes its own position from ``fit(ckpt_path=...)``.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ResumeError: If the state is damaged or has an unknown format.
        """
        if not internals.is_running(self.trainer):
            self.__tracker = self.__loader_without_trainer = None
            self.__loaded = Progress.from_dict(state_dict[STATE_KEY]) if STATE_KEY in state_dict else None

    def __join_run(self, trainer: Trainer) -> None:
        fitting = internals.entry_point(trainer) == "fit"
        if fitting and not (self.__tracker and self.__tracker.follows(trainer)):
            self.__tracker = ProgressTracker(trainer)
        self.__is_set_up = False
        supervisor = Supervisor(trainer, self.__tracker if fitting else None)
        self.__patches, self.__virtual, self.__seeds = supervisor.patches, supervisor.virtual, supervisor.seeds
        supervisor.virtual.configure(self.virtual_devices, self.seed_model)
        internals.use_default_hooks_of(supervisor.patches, trainer, self)
        supervisor.patches.wrap(self, "setup", self._set_up_together)
        if fitting and self.__tracker is not None and trainer.strategy.handles_gradient_accumulation:
            supervisor.patches.wrap(trainer.strategy, "training_step", self.__tracker.step_in_own_window)
        if fitting and self.__lacks("val") and not internals.has_validation_step(trainer):
            internals.hide_val_dataloader(trainer)  # before Lightning warns that it is unused

    def _set_up_together(self, setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Run the user's ``setup``, then make sure that all ranks have the same data, before any step."""
        trainer = self.trainer
        if trainer is None or self.__seeds is None or self.__is_set_up:  # the user's own call, later in the run
            return setup(*args, **kwargs)
        self.__is_set_up, team = True, Team(trainer.world_size)
        with team.failing_together():
            if trainer.training and (devices := self.__virtual_devices()):  # before a long setup
                require_divisible(devices, internals.data_parallel_rank(trainer)[1])
            with Activity("in setup"):
                setup(*args, **kwargs)
        self.__seeds.agree()
        if trainer.training and self.__lacks("val"):
            internals.hide_val_dataloader(trainer)
        if (
            trainer.training
            and isinstance(self.train, Source)
            and self.train._facts().tasks
            and self.__patches is not None
        ):
            internals.find_unused_parameters(self.__patches, trainer)  # a task leaves the others' heads unused
        for split in _SPLITS_USED[internals.entry_point(trainer)]:
            unused = split == "val" and trainer.training and not trainer.enable_validation
            with team.failing_together():
                # An overridden hook is left for Lightning to call; its loaders are checked then.
                skipped = unused or self.__overrides(split) or self.__lacks(split)
                loaders = [] if skipped else flatten(getattr(self, f"{split}_dataloader")())
            facts: dict[str, Any] = {"the number of loaders": len(loaders)}
            for index, loader in enumerate(loaders):
                suffix = f" of loader {index}" if len(loaders) > 1 else ""
                facts |= {name + suffix: value for name, value in loader.sampler.description().items()}
            team.require_agreement(f"the {split} data", facts, SAME_DATA_REMEDY)

    def __training_loader(self) -> PartitionedLoader:
        if self.train is None:
            raise ValueError("There is no train data. Pass train= to the DataModule, or assign self.train in setup().")
        return self.__loader(self.train, "train", self.batch_size, self.global_batch_size, self.collate_fn)

    def __is_asked_only_for_a_size(self) -> bool:
        """DeepSpeed looks at the training loader before it wraps the model, even for a run that does not train."""
        trainer = self.trainer
        if trainer is None or not internals.is_running(trainer) or internals.entry_point(trainer) == "fit":
            return False
        return trainer.strategy.handles_gradient_accumulation and trainer.model is trainer.lightning_module

    def __virtual_devices(self) -> int | None:
        """The Strategy may have been given them."""
        if self.virtual_devices is None and self.__virtual is not None and internals.is_running(self.trainer):
            return self.__virtual.wanted
        return self.virtual_devices

    def __overrides(self, split: str) -> bool:
        hook = f"{split}_dataloader"
        return hook in vars(self) or getattr(type(self), hook) is not getattr(PartitionedDataModule, hook)

    def __lacks(self, split: str) -> bool:
        return getattr(self, split) is None and not self.__overrides(split)

    def __check_given_data(self) -> None:
        if self.train is not None:
            as_source(single_source(self.train))
        for split in ("val", "test", "predict"):
            if (data := getattr(self, split)) is not None:
                for_each_source(split, data, lambda source: as_source(source)._require_exact_evaluation())

    def __evaluation_loaders(self, split: str) -> Any:
        data = getattr(self, split)
        if data is None:
            if split == "val" and not (self.trainer and internals.entry_point(self.trainer) == "validate"):
                return []
            raise ValueError(
                f"There is no {split} data. Pass {split}= to the DataModule, or assign self.{split} in setup()."
            )
        sizes = (
            (self.batch_size, self.global_batch_size) if self.eval_batch_size is None else (self.eval_batch_size, None)
        )
        if sizes[1] is not None and (devices := self.__virtual_devices()):  # a real device may not hold more
            sizes = -(-sizes[1] // devices), None
        collate_fn = self.collate_fn if self.eval_collate_fn is None else self.eval_collate_fn
        kind = PredictionLoader if split == "predict" and self.trainer is not None else PartitionedLoader
        numbers = itertools.count()
        return for_each_source(
            split, data, lambda source: self.__loader(source, "eval", *sizes, collate_fn, kind, next(numbers))
        )

    def __loader(
        self,
        source: Any,
        mode: Any,
        batch_size: int | None,
        global_batch_size: int | None,
        collate_fn: Any,
        kind: type[PartitionedLoader] = PartitionedLoader,
        number: int = 0,
    ) -> PartitionedLoader:
        rank, world_size = (None, None) if self.trainer is None else internals.data_parallel_rank(self.trainer)
        seeds, given = self.__seeds or RunSeeds(), self.seed
        if given is None and lightning_seed() is None and self.trainer is None and self.__loaded is not None:
            given = self.__loaded.state.seed
        loader = kind(
            single_source(source) if mode == "train" else source,
            mode=mode,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            rank=rank,
            world_size=world_size,
            virtual_devices=self.__virtual_devices(),
            seed=seeds.of_loader(number, training=mode == "train", given=given),
            drop_last=self.drop_last,
            num_workers=self.num_workers,
            collate_fn=collate_fn,
            seed_samples=self.seed_samples,
            max_bad_samples=self.max_bad_samples,
            on_data_change=self.on_data_change,
            persistent_workers=self.persistent_workers,
            pin_memory=self.pin_memory,
            prefetch_factor=self.prefetch_factor,
            timeout=self.timeout,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
        )
        loader.sampler.ledger.share_lines(self.__logged)
        if self.trainer is not None:
            loader._drive_by(TrainerDriver(self.trainer))
        return loader
