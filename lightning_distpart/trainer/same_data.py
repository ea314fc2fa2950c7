"""Refusing datasets that differ between the ranks, where one order is split among them."""

from lightning.pytorch import Trainer

from lightning_distpart.audit.dataset_checks import dataset_difference
from lightning_distpart.audit.probes import glance_at
from lightning_distpart.audit.sampling import indexed_tasks
from lightning_distpart.errors import RankMismatchError
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.auditing.callback import PartitionAudit

SAME_DATA_REMEDY = (
    "Every rank must be given the same whole dataset, weights, labels and seed; the splitting is done for you. "
    "Look for an unseeded split, files listed in no fixed order, or a seed or other value that depends on the rank."
)


def require_same_samples(trainer: Trainer, loader: PartitionedLoader, stage: str) -> None:
    """Compare a few samples. All ranks call it together. What cannot be read or compared proves nothing."""
    team = Team(trainer.world_size)
    audits = [callback for callback in internals.callbacks_of(trainer) if isinstance(callback, PartitionAudit)]
    # An audit compares more, except in prediction.
    if team.is_alone or any(stage != "predict" or "agreement" in audit._options.skip for audit in audits):
        return
    datasets = [loader.source.dataset] if loader.source._facts().indexed else indexed_tasks(loader).values()
    for dataset in datasets:
        probes = team.gather(glance_at(loader, dataset, tolerant=loader.max_bad_samples > 0))
        if difference := dataset_difference(probes):
            raise RankMismatchError(
                f"Ranks disagree on the {stage} data: {difference}. {SAME_DATA_REMEDY} If they differ on purpose, add "
                'the callback PartitionAudit(skip=("agreement",)).'
            )
