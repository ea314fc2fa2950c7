"""The DataModule: it builds a `PartitionedLoader` for each source, and brings a `Supervisor` to each run."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from lightning_distpart.arguments import check_batch_sizes, flag, function, one_of, virtual_device_count, whole_number
from lightning_distpart.core.changes import DATA_CHANGE_POLICIES, OnDataChange
from lightning_distpart.core.pickling import PickledByArguments
from lightning_distpart.core.state import START, SavedState
from lightning_distpart.distributed.activity import Activity
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import ResumeError
from lightning_distpart.loading.loader import PartitionedLoader, PredictionLoader, require_no_batch_size
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.bucketed import Bucketed
from lightning_distpart.sources.columns import Data
from lightning_distpart.sources.multitask.task import TaskData
from lightning_distpart.trainer.driver import TrainerDriver
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.loaders import hide_val_dataloader, loader_prefix, reloads_loaders
from lightning_distpart.trainer.internals.state import (
    data_parallel_rank,
    entry_point,
    find_unused_parameters,
    has_validation_step,
    is_running,
)
from lightning_distpart.trainer.loaders import flatten, for_each_source, training_tasks
from lightning_distpart.trainer.namespaces import EitherDataModule, namespace_of
from lightning_distpart.trainer.resume.lockstep import Lockstep
from lightning_distpart.trainer.resume.saved import STATE_KEY, Progress
from lightning_distpart.trainer.resume.tracker import ProgressTracker
from lightning_distpart.trainer.seeds import RunSeeds, lightning_seed
from lightning_distpart.trainer.supervisor import SAME_DATA_REMEDY, Supervisor
from lightning_distpart.trainer.virtual.devices import Auto, VirtualDevices
from lightning_distpart.workers.fetch import SEEDING_CHOICES, SeedSamples
from lightning_distpart.workers.processes import WORKER_OPTIONS

_SPLITS = ("train", "val", "test", "predict")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer", "prepare_data")
_LOADER_OPTIONS = (
    *WORKER_OPTIONS,
    "drop_last",
    "seed_samples",
    "max_bad_samples",
    "on_data_change",
    "persistent_workers",
    "worker_init_fn",
)
"""Those that each loader is given as they are."""
_Sizes = tuple[int | None, int | None]
"""A ``batch_size`` and a ``global_batch_size``."""
_OF_A_RUN = [f"_PartitionedDataModule__{name}" for name in ("tracker", "seeds", "loaders_without_trainer")]


class PartitionedDataModule(PickledByArguments, EitherDataModule):
    """A DataModule that gives each rank its share of the same global batches, with exact evaluation and exact resume.

    A global batch is the batches of all ranks together. Evaluation scores each sample once, with no padding.
    Checkpoints hold the position in the data, so ``fit(ckpt_path=...)`` goes on with the batches of an unbroken run.

    It needs no callback and no special strategy. A subclass may assign ``self.train`` and the others in ``setup``, and
    need not call ``super()`` in any hook.

    A dataset's ``set_epoch`` is called before your hooks, in persistent workers too. Once you have called it from
    ``on_train_start`` or a later hook, it is left to you. ``overfit_batches`` repeats the first batches of epoch 0.
    ``Tuner.scale_batch_size`` tunes ``batch_size``, or the other with ``batch_arg_name="global_batch_size"``. To train
    with one of its loaders in a loop of your own after a run, first call ``set_epoch`` on every rank.

    Args:
        train: A source, such as `Balanced` or `Stream`. A bare dataset means `Uniform`, or `Stream` if it is an
            ``IterableDataset``. A dict of them gives a dict of batches in every step. An epoch is then the longest
            one's, and the others start again in new orders. A `Task` gives one its own batch size or ``collate_fn``.
        val: The validation data: a dataset, or a source that gives each sample once. A dict of them gives several
            loaders, and so does a list of sources or ``Dataset`` objects. Any other list is a list of samples.
        test: The test data, in the same forms as ``val``.
        predict: The data for prediction, in the same forms as ``val``.
        batch_size: The samples in each device's training batch. Give this or ``global_batch_size``. `Bucketed` takes
            neither.
        global_batch_size: The samples in one ``training_step`` over all data-parallel ranks, before any gradient
            accumulation. The number of ranks must divide it. Give this for the same global batches at any device count.
        eval_batch_size: The samples in each device's evaluation batch. It defaults to training's.
        virtual_devices: Train exactly as so many devices would, on any number of real ones up to it. Each real
            device takes the batches of several in turn, within what Lightning sees as one step. ``batch_size`` is then
            for each virtual device.
        seed: The seed for shuffling and augmentation. It defaults to the seed that rank 0 gave to ``seed_everything``.
            Without that it is the checkpoint's, or else rank 0's ``torch.initial_seed()``.
        seed_model: Whether the generators that the model draws from, as for dropout, are seeded from the seed, the step
            and the rank or virtual device. ``"auto"`` does so with ``virtual_devices``. Without them it seeds each from
            its own earlier state, so that a resume is exact. False leaves them alone.
        bitwise: Whether the gradients are added in a fixed order, so that all device counts give the same bits: True,
            False or ``"auto"``, which means with ``virtual_devices``, wherever it can be done.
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
            do not divide ``global_batch_size``, or are more than ``virtual_devices``.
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

    virtual_devices: int | None = None
    seed_model: Auto = "auto"
    max_bad_samples = 0

    # Name-mangled, so that a subclass's own attributes cannot collide with them.
    __tracker: ProgressTracker | None = None
    __seeds: RunSeeds | None = None
    __loaders_without_trainer: Sequence[PartitionedLoader] = ()
    __is_set_up = False

    def __init__(
        self,
        train: TaskData | dict[str, TaskData] | None = None,
        val: Data | dict[str, Data] | list[Data] | None = None,
        test: Data | dict[str, Data] | list[Data] | None = None,
        predict: Data | dict[str, Data] | list[Data] | None = None,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        virtual_devices: int | None = None,
        seed: int | None = None,
        seed_model: Auto = "auto",
        bitwise: Auto = "auto",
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
        self.train = train
        self.val = val
        self.test = test
        self.predict = predict
        self.batch_size = batch_size
        self.global_batch_size = global_batch_size
        self.eval_batch_size = (
            None if eval_batch_size is None else whole_number("eval_batch_size", eval_batch_size, minimum=1)
        )
        self.seed = None if seed is None else whole_number("seed", seed)
        self.virtual_devices = virtual_device_count(virtual_devices)
        self.seed_model = one_of("seed_model", seed_model, SEEDING_CHOICES)
        self.bitwise = one_of("bitwise", bitwise, SEEDING_CHOICES)
        self.drop_last = flag("drop_last", drop_last)
        self.collate_fn = collate_fn
        self.eval_collate_fn = eval_collate_fn
        self.seed_samples = one_of("seed_samples", seed_samples, SEEDING_CHOICES)
        self.max_bad_samples = whole_number("max_bad_samples", max_bad_samples, minimum=0)
        self.on_data_change = one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES)
        self.num_workers = whole_number("num_workers", num_workers, minimum=0)
        self.persistent_workers = persistent_workers
        self.pin_memory = pin_memory
        self.prefetch_factor = prefetch_factor
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context

        for name in ("collate_fn", "eval_collate_fn", "worker_init_fn"):
            if getattr(self, name) is not None:
                function(name, getattr(self, name))
        for name in ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"):
            if getattr(self, name) and not num_workers:
                raise ValueError(f"{name}={getattr(self, name)!r} needs workers. Set num_workers to 1 or more.")

        self.__loaded: dict[str, Any] = {}
        """What `load_state_dict` was given."""
        self.__logged: set[str] = set()
        if train is not None and not training_tasks(train):
            as_source(train)  # which refuses what is no dataset
        for split, data in {"val": val, "test": test, "predict": predict}.items():
            if data is not None:
                for_each_source(split, data, lambda source: as_source(source)._require_exact_evaluation())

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
        if trainer and is_running(trainer):
            self.__join_run(Run.of(trainer))

    def train_dataloader(self) -> Any:
        """Build this rank's training loader.

        Returns:
            A `PartitionedLoader` over ``train``, or for a dict of sources a dict of them.

        Raises:
            ValueError: If there is no training data.
        """
        try:
            loader = self.__training_loader()
        except ValueError:  # there is no train data, or its batches do not fit these devices
            if self.__is_asked_only_for_a_size():
                return []
            raise
        if not self.trainer:
            self.__loaders_without_trainer = loaders = flatten(loader)
            places = Progress.from_dict(self.__loaded).places() if self.__loaded else []
            if places and len(places) != len(loaders):
                raise ResumeError(f"The state is of {len(places)} training sources, and there are {len(loaders)} now.")
            for own, place in zip(loaders, places, strict=False):
                own.load_state_dict(place.state.to_dict())
        return loader

    def val_dataloader(self) -> Any:
        """Build this rank's validation loaders.

        Returns:
            A `PartitionedLoader` over ``val``, or a list or dict of them. Without validation data, an empty list.

        Raises:
            ValueError: Under ``trainer.validate``, if there is no validation data.
        """
        if self.val is None and not (self.trainer and entry_point(self.trainer) == "validate"):
            return []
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
        progress = None
        if self.trainer is None and (loaders := self.__loaders_without_trainer):
            first, *others = states = [SavedState.from_dict(loader.state_dict()) for loader in loaders]
            progress = Progress(Lockstep(loaders).state_from(states, START) if others else first, total_batches=0)
        elif self.__tracker is not None:
            progress = self.__tracker.progress()
        elif self.__loaded:
            progress = Progress.from_dict(self.__loaded)
        return {} if progress is None else {STATE_KEY: progress.to_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a position for use without a Trainer. The next `train_dataloader` goes on from it.

        A Trainer takes its own position from ``fit(ckpt_path=...)``.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ResumeError: If the state is damaged or has an unknown format.
        """
        if not is_running(self.trainer):
            self.__tracker = None
            self.__loaders_without_trainer = ()
            self.__loaded = Progress.from_dict(state_dict[STATE_KEY]).to_dict() if STATE_KEY in state_dict else {}

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("train", "val") and self.__has_fixed_loaders(name) and value is not getattr(self, name):
            raise AttributeError(
                f"Assigning {name} would have no effect, because this fit has made its loaders. Give the Trainer "
                "reload_dataloaders_every_n_epochs=1. To change only how often samples come, assign the source's "
                "weights or proportions."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Keep the attributes, which are the constructor's arguments, and the position as plain values."""
        state = {name: value for name, value in vars(self).items() if name not in _OF_A_RUN}
        position = PartitionedDataModule.state_dict(self).get(STATE_KEY, {})
        return {**state, "_PartitionedDataModule__loaded": position, "_pending": None}

    def _for_preview(self) -> tuple[Any, dict[str, Any]]:
        """Return the training data, and the options that `preview` takes."""
        if self.__overrides("train_dataloader"):
            raise TypeError(f"{type(self).__name__} makes its own train_dataloader. Give preview that loader's source.")
        if self.train is None:
            self.setup("fit")
        (seeds := RunSeeds()).agree()
        seed = (self.__seeds or seeds).of_loader(0, training=True, given=self.seed)
        names = ["virtual_devices", "drop_last", "num_workers", "max_bad_samples"]
        if not isinstance(self.train, Bucketed):
            names += ["batch_size", "global_batch_size"]
        return self.train, {"seed": seed, **{name: getattr(self, name) for name in names}}

    def __join_run(self, run: Run) -> None:
        trainer = run.trainer
        supervisor = run.find(Supervisor) or Supervisor(run, self.__tracker)
        supervisor.virtual.configure(self.virtual_devices, self.seed_model, self.bitwise)
        self.__tracker = supervisor.tracker or self.__tracker
        self.__seeds = supervisor.seeds
        self.__is_set_up = False
        run.wrap(self, "setup", self._set_up_together)
        if trainer.training and self.__lacks("val") and not has_validation_step(trainer):
            hide_val_dataloader(trainer)  # before Lightning warns that it is unused
        # Lightning tells an overridden hook by its code, so the other namespace's default would hide the model's hook.
        own_base = namespace_of(trainer).LightningDataModule
        for hook in _TRANSFER_HOOKS:
            if own_base is not LightningDataModule and not self.__overrides(hook):
                run.set_attribute(self, hook, functools.partial(getattr(own_base, hook), self))

    def _set_up_together(self, setup: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Run the user's ``setup``, then make sure that all ranks have the same data, before any step."""
        trainer: Any = self.trainer
        if self.__is_set_up:  # the user's own call, later in the run
            self.__is_set_up = False  # so that it may assign the data again
            setup(*args, **kwargs)
            self.__is_set_up = True
            return
        self.__is_set_up = True
        team = Team(trainer.world_size)
        with team.failing_together(), Activity("in setup"):
            setup(*args, **kwargs)
        self.__seeds.agree()  # type: ignore[union-attr]
        if trainer.training and self.__lacks("val"):
            hide_val_dataloader(trainer)
        for split in ("train", "val") if trainer.training else [loader_prefix(trainer)]:
            is_unused = split == "val" and trainer.training and not trainer.enable_validation
            # An overridden hook is left for Lightning to call; its loaders are checked then.
            is_skipped = is_unused or self.__overrides(f"{split}_dataloader") or getattr(self, split) is None
            with team.failing_together():
                loaders = [] if is_skipped else flatten(getattr(self, f"{split}_dataloader")())
            if split == "train" and any(loader.source._facts().tasks for loader in loaders):
                find_unused_parameters(trainer, Run.of(trainer).cleanup)  # a task leaves the others' heads unused
            team.require_agreement(f"the {split} data", {"the number of loaders": len(loaders)}, SAME_DATA_REMEDY)
            for loader in loaders:
                team.require_agreement(f"the {split} data", loader.sampler.description(), SAME_DATA_REMEDY)

    def __data(self, split: str) -> Any:
        if (data := getattr(self, split)) is None:
            raise ValueError(
                f"There is no {split} data. Pass {split}= to the DataModule, or assign self.{split} in setup()."
            )
        return data

    def __training_loader(self) -> Any:
        data = self.__data("train")
        sizes = self.batch_size, self.global_batch_size
        if (tasks := training_tasks(data)) is None:
            return self.__loader(data, "train", sizes, self.collate_fn, 0)
        loaders = {}
        for number, (name, task) in enumerate(tasks.items()):
            own = task.batch_size, task.global_batch_size
            collate_fn = task.collate_fn or self.collate_fn
            try:
                loaders[name] = self.__loader(task.source, "train", own if any(own) else sizes, collate_fn, number)
            except ValueError as error:
                raise ValueError(f"train[{name!r}]: {error}") from None
        return loaders

    def __is_asked_only_for_a_size(self) -> bool:
        """DeepSpeed looks at the training loader before it wraps the model, even for a run that does not train."""
        trainer: Any = self.trainer
        is_evaluating = is_running(trainer) and entry_point(trainer) != "fit"
        return (
            is_evaluating
            and trainer.strategy.handles_gradient_accumulation
            and trainer.model is trainer.lightning_module
        )

    def __virtual_devices(self) -> int | None:
        """The Strategy may have been given them."""
        if not self.virtual_devices and self.trainer and is_running(self.trainer):
            return Run.of(self.trainer).require(VirtualDevices).wanted
        return self.virtual_devices

    def __overrides(self, hook: str) -> bool:
        return hook in vars(self) or getattr(type(self), hook) is not getattr(PartitionedDataModule, hook)

    def __has_no_use_for_a_batch_size(self) -> bool:
        """Whether a token budget sizes all the data that would take ``batch_size``."""
        splits = ("train",) if self.eval_batch_size else _SPLITS
        given = [getattr(self, split) for split in splits]
        sources = [one for data in given for one in (data.values() if isinstance(data, dict) else [data])]
        has_own_hooks = any(self.__overrides(f"{split}_dataloader") for split in _SPLITS)
        return not has_own_hooks and all(isinstance(one, Bucketed | None) for one in sources)

    def __has_fixed_loaders(self, split: str) -> bool:
        """Whether a fit has its loaders, and will not ask again. A hook of the user's own may assign at each call."""
        trainer: Any = self.__is_set_up and self.trainer
        if not is_running(trainer) or trainer.train_dataloader is None:
            return False
        return not (reloads_loaders(trainer) or self.__overrides(f"{split}_dataloader"))

    def __lacks(self, split: str) -> bool:
        return getattr(self, split) is None and not self.__overrides(f"{split}_dataloader")

    def __evaluation_loaders(self, split: str) -> Any:
        data = self.__data(split)
        sizes: _Sizes = self.batch_size, self.global_batch_size
        if self.eval_batch_size:
            sizes = self.eval_batch_size, None
        elif self.global_batch_size and (devices := self.__virtual_devices()):  # a real device may not hold more
            sizes = -(-self.global_batch_size // devices), None
        collate_fn = self.collate_fn if self.eval_collate_fn is None else self.eval_collate_fn
        numbers = itertools.count()
        return for_each_source(split, data, lambda one: self.__loader(one, split, sizes, collate_fn, next(numbers)))

    def __loader(self, source: Any, split: str, sizes: _Sizes, collate_fn: Any, number: int) -> PartitionedLoader:
        trainer = self.trainer
        rank, world_size = data_parallel_rank(trainer) if trainer else (None, None)
        seeds = self.__seeds or RunSeeds()
        given = self.seed
        if given is None and lightning_seed() is None and not trainer:
            given = self.__loaded.get("seed")
        source = as_source(source)
        if source._facts().max_tokens:
            if self.__has_no_use_for_a_batch_size():
                require_no_batch_size(source, self.batch_size, self.global_batch_size)
            sizes = None, None
        kind = PredictionLoader if trainer and split == "predict" else PartitionedLoader
        loader = kind(
            source,
            mode="train" if split == "train" else "eval",
            batch_size=sizes[0],
            global_batch_size=sizes[1],
            rank=rank,
            world_size=world_size,
            virtual_devices=self.__virtual_devices(),
            seed=seeds.of_loader(number, training=split == "train", given=given),
            collate_fn=collate_fn,
            **{name: getattr(self, name) for name in _LOADER_OPTIONS},
        )
        loader.sampler.ledger.share_lines(self.__logged)
        if trainer:
            loader._drive_by(TrainerDriver(trainer))
        return loader
