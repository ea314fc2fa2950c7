"""One rank's DataLoader.

`PartitionedLoader` checks the user's options, and gives Lightning the attributes that it expects of a DataLoader. Its
position is in a `Schedule`. Its `Driver` says who is iterating it: the user's own loop, or a Trainer.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, Literal

from torch.utils.data import DataLoader

from lightning_distpart.arguments import flag, one_of, virtual_device_count, whole_number
from lightning_distpart.core.changes import DATA_CHANGE_POLICIES, OnDataChange
from lightning_distpart.core.pickling import PickledByArguments
from lightning_distpart.core.plan import Batch, Context
from lightning_distpart.core.schedule import DerivedBatches, Schedule, ScheduledBatches
from lightning_distpart.core.source import Source
from lightning_distpart.core.state import Cursor, SavedState
from lightning_distpart.distributed.diagnosis import Place
from lightning_distpart.distributed.ranks import Placement
from lightning_distpart.distributed.watching import Watch
from lightning_distpart.errors import warn
from lightning_distpart.loading.driver import Driver, trainer_is_reading
from lightning_distpart.order.keys import derive_key
from lightning_distpart.order.steps import Padding
from lightning_distpart.sources.bare import as_given, as_source
from lightning_distpart.workers.fetch import SEEDING_CHOICES, Collate, SeedSamples
from lightning_distpart.workers.processes import WORKER_OPTIONS, LoadOptions, Workers
from lightning_distpart.workers.tolerance import BadSample


class PartitionedLoader(PickledByArguments, DataLoader[Any]):
    """A DataLoader that gives one rank its share of each global batch.

    Use it in plain PyTorch or Fabric. In a Trainer, `PartitionedDataModule` builds it for you. A global batch is the
    batches of all ranks together. It does not depend on the number of ranks or workers, unless the source says so.

    A finished training pass advances the epoch, and `set_epoch` overrides that. A pass that is abandoned starts again
    from the same place. `state_dict` and `load_state_dict` resume in the middle of an epoch. ``len(loader)`` is always
    that of a whole epoch.

    Args:
        source: A source, such as `Weighted` or `Stream`. A bare dataset means `Uniform`, or `Stream` if it is an
            ``IterableDataset``.
        mode: ``"train"`` or ``"eval"``. Evaluation gives each sample once, in dataset order unless the source says
            otherwise, and ignores ``drop_last``.
        batch_size: The samples in each rank's batch. Give this or ``global_batch_size``. `Bucketed` takes neither.
        global_batch_size: The samples in the batches of all ranks together. The number of ranks must divide it.
        rank: This process's data-parallel rank, from 0. It defaults to the process group's at the time of use, or to 0
            without one. Pass it yourself under tensor parallelism.
        world_size: The number of data-parallel ranks. It defaults to the process group's at the time of use, or to 1
            without one.
        virtual_devices: In training, give the batches that so many ranks would get. It must be a multiple of
            ``world_size``. This rank yields its share of them in turn, so accumulate gradients over
            ``virtual_devices // world_size`` batches. ``batch_size`` is then for each virtual device, and the length
            counts all this rank's batches.
        seed: The seed for shuffling and augmentation. It must be the same on all ranks.
        drop_last: Whether training leaves out the samples that do not fill a last global batch. If False, the last
            batch is shorter, and a sample is repeated only for a rank that would have none.
        num_workers: The number of worker processes. With 0, this process reads the data.
        collate_fn: A function that turns a list of samples into a batch. The default is PyTorch's.
        seed_samples: Whether the global generators of torch, NumPy and ``random`` are seeded for each sample, so that
            augmentation is the same with any ranks and workers: True, False or ``"auto"``. ``"auto"`` does so, but
            seeds a dataset with a batched ``__getitems__`` once for each batch.
        max_bad_samples: How many different samples may raise an exception in ``__getitem__`` or ``transform`` before
            the run stops. Training takes another in the place of each, and evaluation leaves it out.
        on_data_change: What `load_state_dict` does in the middle of an epoch if the data or the seed has changed:
            ``"raise"``, ``"restart"`` the epoch, or ``"warn"`` and go on from the same position.
        persistent_workers: Whether workers stay alive between epochs, as for ``DataLoader``.
        pin_memory: Whether batches are put into pinned memory, as for ``DataLoader``.
        prefetch_factor: How many batches each worker loads ahead, as for ``DataLoader``.
        timeout: The seconds to wait for a worker's batch, or 0 for no limit, as for ``DataLoader``.
        worker_init_fn: A function that each worker calls with its id when it starts, as for ``DataLoader``.
        multiprocessing_context: How workers are started, such as ``"spawn"``, as for ``DataLoader``.
        sampler: Leave it out: the source chooses the order. It is reserved for Lightning, which passes this and the
            next three arguments when it rebuilds a loader.
        batch_sampler: Reserved for Lightning.
        shuffle: Reserved for Lightning. To turn shuffling off, use ``Uniform(dataset, shuffle=False)`` as the source.
        dataset: Reserved for Lightning.

    Raises:
        TypeError: If ``source`` is neither a source nor a dataset, or a reserved argument is given. Also from
            ``len(loader)``, for a stream of unknown length.
        ValueError: If both batch sizes are given, or one is needed and missing. Also if the ranks do not divide
            ``global_batch_size``, the data is too small for one global batch, or ``mode="eval"`` gets a source that
            draws at random. Some of these are raised at the first use, when the ranks are known.
        RuntimeError: While iterating, if more than ``max_bad_samples`` samples fail. With a limit of 0, the dataset's
            own exception is raised.

    Examples:
        >>> from lightning_distpart import PartitionedLoader
        >>> for rank in range(2):
        ...     loader = PartitionedLoader(range(5), mode="eval", batch_size=2, rank=rank, world_size=2)
        ...     print([batch.tolist() for batch in loader])
        [[0, 1], [3]]
        [[2], [4]]

        Stop after one batch of five, and resume on another number of ranks:

        >>> loader = PartitionedLoader(range(100), global_batch_size=20, rank=0, world_size=2)
        >>> first_batch = next(iter(loader))
        >>> resumed = PartitionedLoader(range(100), global_batch_size=20, rank=0, world_size=4)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [len(batch) for batch in resumed]
        [5, 5, 5, 5]
    """

    sampler: Schedule
    _KEPT = ("_position",)
    _reading_thread: int | None = None
    _as_ddp = _idle_ranks = False
    """For a subclass to set. See `Context`."""
    _schedule_class: type[Schedule] = Schedule
    _batches_class: type[ScheduledBatches] = ScheduledBatches

    def __init__(
        self,
        source: Any,
        *,
        mode: Literal["train", "eval"] = "train",
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        virtual_devices: int | None = None,
        seed: int = 0,
        drop_last: bool = True,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        seed_samples: SeedSamples = "auto",
        max_bad_samples: int = 0,
        on_data_change: OnDataChange = "raise",
        persistent_workers: bool = False,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        sampler: None = None,
        batch_sampler: Any = None,
        shuffle: bool | None = None,
        dataset: Any = None,
    ) -> None:
        batches = getattr(batch_sampler, "_batch_sampler", batch_sampler)
        rebuilt = isinstance(batches, ScheduledBatches)
        if rebuilt:  # Lightning overwrites these two arguments
            batch_size = None if isinstance(batches, DerivedBatches) else batch_sampler.batch_size
            drop_last = batch_sampler.drop_last
        elif any(argument is not None for argument in (sampler, batch_sampler, shuffle, dataset)):
            raise TypeError(
                "PartitionedLoader takes no sampler, batch_sampler, shuffle or dataset: its source chooses the order. "
                "Pass Uniform(dataset, shuffle=False), Weighted(dataset, weights) or another source."
            )
        self.source = as_source(source)
        self.mode = one_of("mode", mode, ("train", "eval"))
        self.seed_samples = one_of("seed_samples", seed_samples, SEEDING_CHOICES)
        self.on_data_change = one_of("on_data_change", on_data_change, DATA_CHANGE_POLICIES)
        max_bad_samples = whole_number("max_bad_samples", max_bad_samples, minimum=0)
        virtual_devices = virtual_device_count(virtual_devices)
        if rebuilt and isinstance(batch_sampler.sampler, Schedule):  # for predict
            schedule = batch_sampler.sampler
        else:
            context = Context(
                Placement(
                    rank,
                    world_size,
                    batch_size,
                    global_batch_size,
                    virtual_devices=virtual_devices if mode == "train" else None,
                ),
                seed=whole_number("seed", seed),
                training=mode == "train",
                drop_last=flag("drop_last", drop_last),
                workers=whole_number("num_workers", num_workers, minimum=0),
                frozen=rebuilt,  # for overfit_batches
                pads=Padding.EQUAL if self._as_ddp else Padding.NONE,
                may_be_empty=self._as_ddp,
                idle_ranks=self._idle_ranks,
                max_bad_samples=max_bad_samples,
            )
            require_no_batch_size(self.source, batch_size, global_batch_size)
            schedule = self._schedule_class(self.source, context)
            batches_class = DerivedBatches if batch_size is None else self._batches_class
            batch_sampler = batches_class(schedule, batch_size, drop_last)
        self._workers = Workers()
        self._driver = Driver()
        super().__init__(
            self.source.dataset if self.source._facts().indexed else self.source,  # type: ignore[arg-type]
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            persistent_workers=persistent_workers,
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        # Lightning rebuilds a loader from its __dict__, so that holds the arguments as given; properties resolve them.
        vars(self).update(
            sampler=schedule,
            seed=seed,
            drop_last=drop_last and mode == "train",
            virtual_devices=virtual_devices,
            max_bad_samples=max_bad_samples,
            rank=rank,
            world_size=world_size,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
        )

    @property
    def rank(self) -> int:
        """This process's rank: the one that was given, or else the process group's."""
        return self.sampler.plan.layout().rank

    @property
    def world_size(self) -> int:
        """The number of real ranks: the one that was given, or else the process group's."""
        return self.sampler.plan.devices().step

    @property
    def global_batch_size(self) -> int | None:
        """The samples in the batches of all devices together, or None for `Bucketed` and `MultiTask`."""
        return None if self.sampler.plan.own_batches else self.sampler.plan.layout().global_batch_size

    @property
    def batch_size(self) -> int | None:
        """The samples in one device's batch, or None for `Bucketed` and `MultiTask`, which size their own batches."""
        return None if self.sampler.plan.own_batches else self.sampler.plan.layout().batch_size

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """Only `DataLoader.__init__` gets here; afterwards `DataLoader` refuses the assignment."""

    @property
    def max_bad_samples(self) -> int:
        """The limit that was given."""
        return self.sampler.plan.context.max_bad_samples

    @property
    def epoch(self) -> int:
        """The epoch that the next pass gives, counting from 0. After a resume, start your loop at it."""
        return self.sampler.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass.

        A restored position in that epoch is kept. Choosing another epoch discards it, with a warning.

        Args:
            epoch: The epoch, counting from 0. It must be the same on all ranks.
        """
        self._driver = self._driver.after_positioning()
        self.sampler.go_to_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was handed out.

        Batches that workers have only loaded ahead do not count.

        Returns:
            A dict of a few plain values for `load_state_dict`. It is the same on all ranks.
        """
        if self._reading_thread not in (None, threading.get_ident()):
            warn(
                "This loader is read by another thread, such as MpDeviceLoader's, which runs ahead of the steps. "
                "Unless you have used the whole epoch, a resume from this state skips batches. Iterate the loader "
                "itself, or give a Trainer a PartitionedDataModule."
            )
        return self.sampler.saved_state(self.sampler.consumed()).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, on any number of ranks and workers.

        Args:
            state_dict: What `state_dict` returned.

        Raises:
            ResumeError: If the state is damaged or has an unknown format. With ``on_data_change="raise"``, also if it
                is from the middle of an epoch and the data or the seed has changed.
        """
        self._driver = self._driver.after_positioning()
        self.sampler.restore(self.sampler.cursor_from(SavedState.from_dict(state_dict), self.on_data_change))

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return Pass(self._batches())

    def __len__(self) -> int:
        # list(loader) asks for this too. A look at the data may not wait for other ranks to count shards with it.
        if self.source._facts().is_uncounted and self._driver.purpose() == "peek":
            batches = (self.sampler.peek_plan(self.num_workers).length() or 0) * self.sampler.turns
        else:
            batches = super().__len__()
        return batches // self.sampler.turns if self._driver.is_trainer and self.mode == "train" else batches

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        del arguments["sampler"], arguments["batch_sampler"], arguments["dataset"]
        arguments |= {"source": as_given(self.source), "seed": self.sampler.seed}
        if not self.num_workers:  # it may have been assigned since, and DataLoader would refuse these
            return arguments | {"prefetch_factor": None, "persistent_workers": False}
        return arguments | {"multiprocessing_context": self.multiprocessing_context}

    @property
    def _position(self) -> dict[str, Any]:
        """Where a pickled or copied loader goes on."""
        schedule = self.sampler
        flags = {name: getattr(schedule, name) for name in ("_epoch_was_set", "_just_restored", "_epoch_offset")}
        return {"start": tuple(schedule.start), "reached": tuple(schedule.reached), "flags": flags}

    @_position.setter
    def _position(self, position: dict[str, Any]) -> None:
        self.sampler.seek(Cursor(*position["start"]))
        if position["reached"] != position["start"]:
            self.sampler.reached = Cursor(*position["reached"])
        vars(self.sampler).update(position["flags"])

    @property
    def _iterator(self) -> Any:
        """Lightning ends persistent workers through this attribute of a DataLoader, and then clears it."""
        return self._workers.iterator

    @_iterator.setter
    def _iterator(self, _: object) -> None:
        self._workers.release()

    def _drive_by(self, driver: Driver) -> None:
        self._driver = driver

    def _batches(self) -> Iterator[Batch]:
        # A generator, so nothing is read before the first next(): Lightning calls iter() before it restores the epoch.
        purpose = self._driver.purpose()
        schedule = self.sampler
        if purpose == "peek":
            yield from schedule.peek(self._options())
            return
        if purpose == "too early":
            return
        if self.num_workers != schedule.plan.context.workers:
            self._workers.close()
            schedule.replan(workers=whole_number("num_workers", self.num_workers, minimum=0))
        self._driver.require_turns(schedule)
        if self._driver.is_trainer:
            schedule.stay_in_epoch()
        self._reading_thread = threading.get_ident()
        with Watch(self._place, "left its loader's pass", alone=schedule.plan.team().is_alone):
            yield from schedule.run(
                self._options(),
                self._workers,
                self.batch_sampler,
                is_for_trainer=trainer_is_reading.get() or self._driver.is_trainer,
                on_skip=partial(self._driver.skip_step, schedule),
            )

    def _place(self) -> Place:
        reached = self.sampler.reached
        return Place("in its loop", f"at step {self.sampler.plan.steps_taken(reached)} of epoch {reached.epoch}")

    def _reads_the_same_as(self, old: "PartitionedLoader") -> bool:
        """Whether it has the very same source, and would read it in the same way."""
        options = attrgetter("collate_fn", "seed_samples", "worker_init_fn", "pin_memory", "prefetch_factor")
        plan = self.sampler.plan
        is_alike = self.source is old.source and options(self) == options(old)
        return is_alike and plan.runs_on and self.source._facts().streamed and plan.context == old.sampler.plan.context

    def _replace(self, old: "PartitionedLoader", *, keep_readers: bool) -> None:
        """End the old loader's readers, or keep them: new ones must read their way back to where those stopped."""
        if keep_readers:
            self._workers = old._workers
            old._workers = Workers()
        old._workers.close()

    def _options(self) -> LoadOptions:
        options: dict[str, Any] = {name: getattr(self, name) for name in WORKER_OPTIONS}
        if self.num_workers:
            # A feed takes a step's batches at once, so the workers must be making the whole of the next step.
            options["prefetch_factor"] = (self.prefetch_factor or 2) + (self.sampler.turns - 1) // self.num_workers
        return LoadOptions(
            self.collate_fn,
            self.seed_samples,
            worker_seed=derive_key(self.sampler.seed, "workers", *self.sampler.start[:2], self.rank),
            steps_ahead=self.num_workers * ((self.prefetch_factor or 0) + 1),
            persistent_workers=self.persistent_workers,
            worker_init_fn=self.worker_init_fn,
            **options,
        )


def require_no_batch_size(source: Source, batch_size: int | None, global_batch_size: int | None) -> None:
    if (budget := source._facts().max_tokens) and (batch_size or global_batch_size):
        raise ValueError(
            f"A batch size would have no effect on Bucketed, whose batches hold up to {budget} tokens. Leave it out, "
            "and size them with max_tokens. For other data's evaluation, give a DataModule eval_batch_size."
        )


class PredictionLoader(PartitionedLoader):
    """For ``Trainer.predict``, whose steps hold no collective, so that there may be fewer samples than ranks."""

    _idle_ranks = True


def bad_samples_of(loader: object) -> list[BadSample]:
    """Return those that this rank has met in the loader's latest pass."""
    return list(loader.sampler.ledger.bad_samples.of_pass.values()) if isinstance(loader, PartitionedLoader) else []


class Pass(Iterator[Any]):
    """A pass that can be pickled, as an empty one. Spawned workers pickle the whole Trainer with a bound method."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)
