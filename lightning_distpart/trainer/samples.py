"""Which samples are in the batch in hand."""

from itertools import chain
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.core.schedule import GivenBatch
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.upgrade import is_unbatched
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.internals.loaders import is_sequential, shaped_as_batch
from lightning_distpart.trainer.internals.state import is_running
from lightning_distpart.trainer.loaders import our_loaders, stage_loaders
from lightning_distpart.trainer.namespaces import in_each

_NOT_KNOWN = (
    "The samples are not known, because only your own DataLoader reads them. Give the data to a PartitionedDataModule "
    "or a PartitionedLoader, let strategy='ddp_partitioned' upgrade the loader, or have each sample carry its id."
)


def sample_ids(trainer: Trainer) -> Any:
    """Return the ids of the samples in this rank's current batch, in the order in which ``collate_fn`` got them.

    Use it to find the samples behind a loss spike. Call it in a training, validation, test or predict step, or in a
    hook for that batch. It needs no other rank, and reads no data. An id is:

    - for a dataset, the sample's index in it.
    - for a stream, ``(shard, record)``: the shard's index in your list, and the sample's number in the shard before any
      shuffling. A stream without shards is shard 0, and a presplit one has the rank's number.
    - for a row of `Packed`, a list of its documents' ids.
    - in a `MultiTask`, a pair of the task's name and the task's own id.

    With virtual devices, the current batch is one device's from its transfer to its backward pass. From then on, as in
    ``on_train_batch_end``, it is the batches of all the devices that this rank stands for, in their order.

    Args:
        trainer: The running Trainer, which is ``self.trainer`` in a LightningModule.

    Returns:
        A list with an id for each sample. A batch that combines several loaders gives such lists in the batch's own
            list or dict.

    Raises:
        TypeError: If ``trainer`` is not a Trainer.
        RuntimeError: If there is no current batch, or the loader's samples are not known, as for a plain
            ``DataLoader``.

    Examples:
        >>> import lightning as L
        >>> from lightning_distpart import PartitionedDataModule, sample_ids
        >>> class Model(L.LightningModule):
        ...     def predict_step(self, batch):
        ...         return sample_ids(self.trainer)
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1,
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.predict(Model(), PartitionedDataModule(predict=[5.0, 6.0, 7.0], batch_size=2))
        [[0, 1], [2]]
    """
    if not isinstance(trainer, in_each("Trainer")):
        raise TypeError(f"sample_ids takes a Trainer, not a {type(trainer).__name__}. In a step, pass self.trainer.")
    in_hand = Run.of(trainer).in_hand() if is_running(trainer) else None
    loaders = stage_loaders(trainer)
    if in_hand is None:
        if is_running(trainer) and len(our_loaders(loaders)) < len(loaders):  # a run does not follow plain DataLoaders
            raise RuntimeError(_NOT_KNOWN)
        raise RuntimeError(
            "sample_ids was called while this Trainer has no batch in hand. Call it in a step, or in a hook such as "
            "on_train_batch_end, and keep the result if you need it later."
        )
    combined, fetched = in_hand
    turn = Run.of(trainer).turn
    given = [step if turn is None else step[turn : turn + 1] for step in fetched.given]
    if is_sequential(combined):
        return _ids(loaders[fetched.dataloader_idx], given[fetched.dataloader_idx])
    return shaped_as_batch(combined, list(map(_ids, loaders, given)))


def _ids(loader: Any, given: tuple[GivenBatch, ...]) -> list[Any] | None:
    """Return None for a loader that has run out before the others, whose part of the batch is None too."""
    of_batches: list[Any] = [batch.names() for batch in given]
    if not isinstance(loader, PartitionedLoader) or any(names is None for names in of_batches):
        raise RuntimeError(_NOT_KNOWN)
    ids = list(chain(*of_batches))
    # With batch_size=None, a sampler may give whole batches of indices.
    if ids and is_unbatched(loader) and loader.source._facts().indexed and isinstance(ids[0], list):
        return list(chain(*ids))
    return ids if given else None
