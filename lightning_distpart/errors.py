"""The package's errors, its logger, its warning category, and the one function that warns."""

import logging
import warnings

log = logging.getLogger("lightning_distpart")


class PartitionWarning(UserWarning):
    """The category of every warning from this package.

    A warning means that the run goes on, but may not do what you expect. For example, some samples are never trained
    on, or a resume is not exact. The message gives the cause and the remedy. Filter by this category to silence the
    warnings, or to make them errors.

    Examples:
        >>> import warnings
        >>> from lightning_distpart import PartitionedLoader, PartitionWarning
        >>> loader = PartitionedLoader(range(8), batch_size=2)
        >>> first_batch = next(iter(loader))
        >>> loader.load_state_dict(loader.state_dict())
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", PartitionWarning)
        ...     loader.set_epoch(3)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.PartitionWarning: set_epoch(3) discards the restored position, ...
    """


class RankMismatchError(ValueError):
    """Ranks disagree on their data or settings.

    Every rank raises it before the first batch if the ranks' sizes, weights, labels, ``Subset`` indices, shards,
    seeds or samples differ. It is also raised later, if ranks or workers that should read the same stream get different
    samples.

    Build the same data on every rank: call ``seed_everything`` before any split, and sort lists of files. Shuffle a
    stream with the global generators or with ``shuffle_buffer``. If the stream already splits itself by rank, pass
    ``presplit=True``.

    Examples:
        >>> from lightning_distpart import RankMismatchError
        >>> issubclass(RankMismatchError, ValueError)
        True
    """


class ResumeError(ValueError):
    """A saved position in the data is damaged, has an unknown format, or belongs to other data.

    It is raised when you resume from a checkpoint, or load a loader's state. The remedy depends on the cause:

    - The data or the seed has changed in the middle of an epoch. Restore it, or pass ``on_data_change="restart"`` or
      ``"warn"``.
    - `Scattered` data or a presplit stream was saved on another number of devices. Resume on that number, or from the
      end of an epoch.
    - The format is newer than this release. Upgrade the package.
    - The state is damaged. Use another checkpoint, or load the weights alone.

    Examples:
        >>> from lightning_distpart import PartitionedLoader
        >>> loader = PartitionedLoader(range(10), batch_size=2)
        >>> first_batch = next(iter(loader))
        >>> PartitionedLoader(range(12), batch_size=2).load_state_dict(loader.state_dict())  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.ResumeError: Cannot resume at sample 2 of epoch 0, because the data has changed: ...
    """


class AuditError(AssertionError):
    """The base class of the errors from `PartitionAudit` and from the assertions in `lightning_distpart.testing`.

    Catch it to catch any of them. It is an ``AssertionError``, and the audit raises it on every rank. The message gives
    the likely cause and the remedy.

    The audit raises this class itself when ranks sync logged values under different names, or in different orders. Log
    the same names on every rank, or pass ``sync_dist=False``.

    Examples:
        >>> from lightning_distpart import AuditError, testing
        >>> try:
        ...     testing.assert_dataset_elements_not_equal([5, 5])
        ... except AuditError as error:
        ...     print(error)
        dataset[0] and dataset[1] are equal.
    """


class DatasetLocallyNondeterministic(AuditError):
    """Two reads of one index of a dataset give different samples.

    `PartitionAudit` raises it when ``__getitem__`` depends on the clock, or on a generator that is made without a seed
    at each read. With ``strict=True``, and in `testing.assert_dataset_compatible_with_megatron`, ordinary random
    augmentation raises it too. Seed your generator from `sample_seed`, or from the index if every read must be the
    same.

    Examples:
        >>> import numpy as np
        >>> from lightning_distpart import testing
        >>> class Noise:
        ...     def __len__(self):
        ...         return 4
        ...     def __getitem__(self, index):
        ...         return np.random.default_rng().normal(size=8)
        >>> testing.assert_dataset_compatible_with_megatron(Noise())  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.DatasetLocallyNondeterministic: Two reads of dataset[0] differ. ...
    """


class DatasetDistributedNondeterministic(AuditError):
    """An index gives different samples on different ranks, or reading it reseeds a global generator.

    `PartitionAudit` raises it before the first batch. The usual causes are a split without a seed, an unsorted list of
    files, the rank in a seed, or a call such as ``torch.manual_seed`` in ``__getitem__``. Seed every split, sort the
    files, and draw from a private generator.

    Examples:
        >>> import random
        >>> from lightning_distpart import testing
        >>> class Reseeding:
        ...     def __len__(self):
        ...         return 4
        ...     def __getitem__(self, index):
        ...         random.seed(index)  # use random.Random(index) instead
        ...         return random.random()
        >>> testing.assert_dataset_compatible_with_megatron(Reseeding())  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.DatasetDistributedNondeterministic: Reading dataset[0] reseeds the global ...
    """


class ShardOverlapError(AuditError):
    """Several ranks or workers were given the same samples.

    `PartitionAudit` raises it during a run, or at the end of a pass over a loader. The usual causes are an
    ``IterableDataset`` that every rank or worker reads whole, and a sampler that does not split by rank or has a
    different seed on each. Use ``strategy="ddp_partitioned"``, or give the data to a `PartitionedDataModule`.

    Examples:
        >>> from lightning_distpart import testing
        >>> def make_sampler(rank, world_size):
        ...     return range(4)  # it ignores the rank
        >>> testing.assert_shards_disjoint_and_complete(make_sampler, 4, world_size=2)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.ShardOverlapError: The shards hold 4 repeats, ...
    """


class UnevenStepsError(AuditError):
    """Ranks would train on different numbers of batches, and hang.

    `PartitionAudit` raises it before the batch that would hang, even with ``on_violation="warn"``. The usual cause is
    that the ranks have shares of different sizes. Use a source such as `Stream` or `Bucketed`, which ends on all ranks
    together.

    Examples:
        >>> from lightning_distpart import testing
        >>> def make_sampler(rank, world_size):
        ...     return range(rank, 5, world_size)
        >>> testing.assert_shards_disjoint_and_complete(make_sampler, 5, world_size=2)
        Traceback (most recent call last):
        lightning_distpart.errors.UnevenStepsError: The ranks take from 2 to 3 steps.
    """


class DataLeakError(AuditError):
    """Validation or test samples are among the training samples.

    `PartitionAudit` raises it when held-out and training subsets of one dataset share samples, on any ranks. The usual
    cause is a split that is made again without a seed. Split once, with a seeded ``generator``. If you evaluate on
    training samples on purpose, pass ``skip=("leakage",)`` to the audit.

    Examples:
        >>> import lightning as L
        >>> import torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from torch.utils.data import DataLoader, Subset
        >>> from lightning_distpart import PartitionAudit
        >>> rows = torch.randn(10, 32)
        >>> train, val = Subset(rows, range(8)), Subset(rows, range(6, 10))  # both have rows 6 and 7
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1, max_epochs=1, callbacks=[PartitionAudit()],
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(BoringModel(), DataLoader(train), DataLoader(val))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.DataLeakError: ...
    """


class PeerMismatchError(AuditError):
    """Ranks that work on one batch together, such as tensor-parallel peers, were given different data.

    `PartitionAudit` raises it. The usual cause is data that is split by the global rank. Split it by the data-parallel
    rank, as `PartitionedDataModule` does.

    Examples:
        >>> from lightning_distpart import AuditError, PeerMismatchError
        >>> issubclass(PeerMismatchError, AuditError)
        True
    """


class StreamError(RuntimeError):
    """A stream's ``read`` or ``transform`` failed, or a shard does not have its stated size.

    Every rank raises it. The message names the shard and the record, counting from 0, and your own exception is its
    cause. Fix that shard or function. To go on past a few samples whose ``transform`` fails, set ``max_bad_samples``.
    For a wrong size, pass ``sizes="count"`` or leave ``sizes`` out.

    Examples:
        >>> from lightning_distpart import PartitionedLoader, Stream
        >>> source = Stream(["1", "two", "3"], transform=int)
        >>> list(PartitionedLoader(source, batch_size=3))  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_distpart.errors.StreamError: The transform of ... failed with ValueError: ...
    """


def error_text(error: BaseException) -> str:
    """Return an error's class and message, to quote in another."""
    return f"{type(error).__name__}: {error}"


def warn(message: str, *, rank: int = 0) -> None:
    """Give a `PartitionWarning`. Pass ``rank`` if all ranks come to the same warning, and only rank 0 gives it."""
    if rank == 0:
        warnings.warn(message, PartitionWarning, stacklevel=2)
