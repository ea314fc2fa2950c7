"""Predictions in dataset order."""

import warnings
from collections.abc import Mapping
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.errors import PartitionWarning
from lightning_distpart.loading.joining import Single, join_in_order
from lightning_distpart.loading.loader import bad_samples_of
from lightning_distpart.loading.upgrade import is_unbatched
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.ranks import in_process_group
from lightning_distpart.runtime.source import facts_of
from lightning_distpart.runtime.tolerance import in_order, listed
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.xla import agree_through_strategy

_NO_OUTPUTS = (
    "There are no outputs to gather. Pass what trainer.predict() returned. It returns none with "
    "return_predictions=False, or under a spawn or notebook strategy; use a BasePredictionWriter there."
)


def gather_predictions(trainer: Trainer, outputs: Any, *, return_missing: bool = False) -> Any:
    """Collect what ``trainer.predict`` returned on all ranks, in dataset order, on rank 0.

    All ranks must call it, before the next ``predict``. ``predict_step`` must return one row or item for each sample,
    bare or in a tuple, dict or dataclass. Batches are joined field by field: tensors and arrays into one, and lists, or
    tensors of unlike shapes, into a list.

    Samples that were left out under ``max_bad_samples`` have no row. A warning lists them, unless you ask for their ids
    with ``return_missing``.

    Args:
        trainer: The Trainer that made the predictions.
        outputs: What ``trainer.predict`` returned on this rank.
        return_missing: Whether to return the ids of the samples that could not be read too.

    Returns:
        The joined predictions on rank 0, and None on the other ranks. Several loaders give a list or dict of such
            results, and a `MultiTask` gives a dict by task. With ``return_missing`` the result is a pair, which on the
            other ranks is ``(None, None)``. It holds the predictions, and the missing samples' ids in order, as
            `sample_ids` gives them.

    Raises:
        ValueError: On all ranks, if ``outputs`` is None, as it is under a spawn or notebook strategy. Also if the order
            of a loader's samples is not known, a sampler repeats samples, or the outputs do not have one row for each
            sample.

    Examples:
        >>> import lightning as L
        >>> from lightning_distpart import PartitionedDataModule, gather_predictions
        >>> class Doubler(L.LightningModule):
        ...     def predict_step(self, batch):
        ...         return {"double": 2 * batch}
        >>> trainer = L.Trainer(
        ...     accelerator="cpu", devices=1,
        ...     logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> outputs = trainer.predict(Doubler(), PartitionedDataModule(predict=range(5), batch_size=2))
        >>> gather_predictions(trainer, outputs)
        {'double': tensor([0, 2, 4, 6, 8])}
    """
    if outputs is None and not in_process_group():  # the ranks of a spawn or notebook strategy are gone
        raise ValueError(_NO_OUTPUTS)
    agree_through_strategy(trainer, patches := Patches())
    try:
        return _gathered(trainer, outputs, return_missing)
    finally:
        patches.undo()


def _gathered(trainer: Trainer, outputs: Any, return_missing: bool) -> Any:
    team = Team(trainer.world_size)
    with team.failing_together():
        if outputs is None or trainer.predict_dataloaders is None:
            raise ValueError(_NO_OUTPUTS)
        loaders = flatten(trainer.predict_dataloaders)
        by_loader = [outputs] if len(loaders) == 1 else outputs
        mine = [_with_ids(loader, batches) for loader, batches in zip(loaders, by_loader, strict=True)]
        bad = [bad_samples_of(loader) for loader in loaders]
    ranks = team.gather_on_first((internals.data_parallel_rank(trainer)[0], (mine, bad)))
    with team.failing_together():
        if ranks is None:
            return (None, None) if return_missing else None
        shards, bad_of_shards = zip(*dict(ranks).values(), strict=True)  # tensor-parallel peers have the same
        results = [
            _joined(loader, [pair for shard in shards for pair in shard[n]], len(shards) - 1)
            for n, loader in enumerate(loaders)
        ]
    missing = [in_order(chain.from_iterable(of_loader)) for of_loader in zip(*bad_of_shards, strict=True)]
    predictions = _shaped_as(trainer.predict_dataloaders, results)
    if return_missing:
        return predictions, _shaped_as(trainer.predict_dataloaders, [[one.id for one in own] for own in missing])
    for number, own in enumerate(missing):
        if own:
            of_loader = f" of loader {number}" if len(missing) > 1 else ""
            warnings.warn(
                f"{len(own)} samples{of_loader} could not be read and have no prediction, so the rows after them have "
                f"moved up. return_missing=True returns their ids:{listed(own)}",
                PartitionWarning,
                stacklevel=3,
            )
    return predictions


def _shaped_as(given: Any, results: list[Any]) -> Any:
    if isinstance(given, Mapping) and len(given) == len(results):
        return dict(zip(given, results, strict=True))
    return results if isinstance(given, list | tuple) or len(results) > 1 else results[0]


def _with_ids(loader: Any, batches: list[Any]) -> list[tuple[Any, list[Any]]]:
    ids = internals.predicted_indices(loader)
    if ids is None:
        raise ValueError(
            f"The order of a {type(getattr(loader, 'dataset', loader)).__name__}'s samples is not known from this "
            "loader. Predict with a PartitionedDataModule, or with strategy='ddp_partitioned' and, for a stream, "
            "DataLoader(Stream(dataset))."
        )
    if len(batches) > len(ids):
        raise ValueError(f"Got {len(batches)} outputs for {len(ids)} batches. Pass what trainer.predict() returned.")
    pairs = list(zip(batches, ids, strict=False))  # workers ask for indices ahead
    if is_unbatched(loader):  # the one key is a batch's indices, or else the output is one sample's
        return [(batch, key) if isinstance(key, list) else (Single([batch]), [key]) for batch, (key,) in pairs]
    return pairs


def _joined(loader: Any, pairs: list[tuple[Any, list[Any]]], padding: int) -> Any:
    if not ((facts := facts_of(loader)) and facts.tasks):
        return join_in_order(*zip(*pairs, strict=True), padding=padding) if pairs else []
    by_task = {name: [pair for pair in pairs if pair[1][0][0] == name] for name in facts.tasks}
    return {name: _joined(None, task_pairs, padding) for name, task_pairs in by_task.items()}
