"""Predictions in dataset order."""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.core.source import facts_of
from lightning_distpart.distributed.agreement import Team
from lightning_distpart.errors import warn
from lightning_distpart.loading.joining import Single, join_in_order
from lightning_distpart.loading.loader import bad_samples_of
from lightning_distpart.loading.upgrade import is_unbatched
from lightning_distpart.trainer.internals.loaders import predicted_indices
from lightning_distpart.trainer.internals.state import data_parallel_rank
from lightning_distpart.trainer.loaders import flatten
from lightning_distpart.trainer.xla import agree_through_strategy
from lightning_distpart.workers.tolerance import in_order, listed


def gather_predictions(trainer: Trainer, outputs: Any, *, return_missing: bool = False) -> Any:
    """Collect what ``trainer.predict`` returned on all ranks, in dataset order, on rank 0.

    All ranks must call it, before the next ``predict``. ``predict_step`` must return one row or item for each sample,
    bare or in a tuple, dict or dataclass. Batches are joined field by field: tensors and arrays into one, and lists, or
    tensors of unlike shapes, into a list.

    Samples that were left out under ``max_bad_samples`` have no row. A warning lists them, unless you ask for their ids
    with ``return_missing``.

    Under the Strategy, give a stream as ``DataLoader(Stream(dataset))``, so that it is split. There may be fewer
    samples than ranks. A ``BasePredictionWriter`` gets true indices too: for a stream, numbers that sort in its order,
    and for a `MultiTask`, pairs of a task and an index.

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
    with ExitStack() as cleanup:
        if outputs is not None:  # or else the ranks of a spawn or notebook strategy are gone, and cannot be asked
            agree_through_strategy(trainer, cleanup)
        return _gathered(trainer, outputs, return_missing)


def _gathered(trainer: Trainer, outputs: Any, return_missing: bool) -> Any:
    team = Team(trainer.world_size)
    given = trainer.predict_dataloaders
    loaders = flatten(given)
    with team.failing_together():
        if outputs is None or not loaders:
            raise ValueError(
                "There are no outputs to gather. Pass what trainer.predict() returned. It returns none with "
                "return_predictions=False, or under a spawn or notebook strategy; use a BasePredictionWriter there."
            )
        by_loader = [outputs] if len(loaders) == 1 else outputs
        mine = [_with_ids(loader, batches) for loader, batches in zip(loaders, by_loader, strict=True)]
    ranks = team.gather_on_first((data_parallel_rank(trainer)[0], (mine, list(map(bad_samples_of, loaders)))))
    with team.failing_together():
        if ranks is None:
            return (None, None) if return_missing else None
        shards, bad_of_shards = zip(*dict(ranks).values(), strict=True)  # tensor-parallel peers have the same
        results = [
            _joined(loader, list(chain(*pairs)), len(pairs) - 1)
            for loader, *pairs in zip(loaders, *shards, strict=True)
        ]
    missing = [in_order(chain(*of_loader)) for of_loader in zip(*bad_of_shards, strict=True)]
    predictions = _shaped_as(given, results)
    if return_missing:
        return predictions, _shaped_as(given, [[one.id for one in own] for own in missing])
    for own in filter(None, missing):
        warn(
            f"{len(own)} samples could not be read and have no prediction, so the rows after them have moved up. "
            f"return_missing=True returns their ids:{listed(own)}"
        )
    return predictions


def _shaped_as(given: Any, results: list[Any]) -> Any:
    if isinstance(given, Mapping) and len(given) == len(results):
        return dict(zip(given, results, strict=True))
    return results if isinstance(given, list | tuple) or len(results) > 1 else results[0]


def _with_ids(loader: Any, batches: list[Any]) -> list[tuple[Any, list[Any]]]:
    ids = predicted_indices(loader)
    if ids is None:
        raise ValueError(
            "The order of the samples is not known from this loader. "
            "Predict with a PartitionedDataModule, or with strategy='ddp_partitioned' and, for a stream, "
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
