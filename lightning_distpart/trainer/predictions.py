"""Predictions in dataset order."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.loading.joining import Single, join_in_order
from lightning_distpart.loading.upgrade import is_unbatched
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.source import facts_of
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.loaders import flatten


def gather_predictions(trainer: Trainer, outputs: Any) -> Any:
    """Return what ``trainer.predict`` gave on all ranks, in dataset order, on rank 0; and None on the others.

    Batches are joined field by field: tensors and arrays into one, and lists, or tensors of unlike shapes, into a list.
    Several loaders give a list or dict of such results, and a `MultiTask` a dict by task. All ranks must call it.
    """
    team = Team(trainer.world_size)
    with team.failing_together():
        if outputs is None or trainer.predict_dataloaders is None:
            raise ValueError(
                "There are no outputs to gather. Pass what trainer.predict() returned. It returns none with "
                "return_predictions=False, or under a spawn or notebook strategy; use a BasePredictionWriter there."
            )
        loaders = flatten(trainer.predict_dataloaders)
        by_loader = [outputs] if len(loaders) == 1 else outputs
        mine = [_with_ids(loader, batches) for loader, batches in zip(loaders, by_loader, strict=True)]
    ranks = team.gather_on_first((internals.data_parallel_rank(trainer)[0], mine))
    with team.failing_together():
        if ranks is None:
            return None
        shards = list(dict(ranks).values())  # tensor-parallel peers have the same
        results = [
            _joined(loader, [pair for shard in shards for pair in shard[n]], len(shards) - 1)
            for n, loader in enumerate(loaders)
        ]
    if isinstance(given := trainer.predict_dataloaders, Mapping) and len(given) == len(results):
        return dict(zip(given, results, strict=True))
    return results if isinstance(given, list | tuple) or len(results) > 1 else results[0]


def _with_ids(loader: Any, batches: list[Any]) -> list[tuple[Any, list[Any]]]:
    ids = internals.predicted_indices(loader)
    if ids is None:
        raise ValueError(
            f"The order of a {type(getattr(loader, 'dataset', loader)).__name__}'s samples is not known from this "
            "loader. Predict with a PartitionedDataModule, or with strategy='ddp_partitioned'."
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
