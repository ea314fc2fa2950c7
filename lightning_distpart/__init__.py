"""The same batches at any device count, exact metrics and exact resume, for PyTorch Lightning."""

from lightning_distpart import graph, testing
from lightning_distpart.core.migrations import stand_in_for_old_names as _stand_in_for_old_names
from lightning_distpart.core.pickling import _blank  # noqa: F401  # pickles name it
from lightning_distpart.errors import (
    AuditError,
    DataLeakError,
    DatasetDistributedNondeterministic,
    DatasetLocallyNondeterministic,
    PartitionWarning,
    PeerMismatchError,
    RankMismatchError,
    ResumeError,
    ShardOverlapError,
    StreamError,
    UnevenStepsError,
)
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.loading.samplers import DistributedWeightedSampler, PartitionedSampler
from lightning_distpart.previewing.result import preview
from lightning_distpart.seeding.generators import sample_seed
from lightning_distpart.sources.balanced import Balanced
from lightning_distpart.sources.bucketed import Bucketed
from lightning_distpart.sources.custom import CustomSource
from lightning_distpart.sources.grouped import Grouped
from lightning_distpart.sources.multitask import MultiTask, Task
from lightning_distpart.sources.packed import Packed
from lightning_distpart.sources.partition import partition_dataset
from lightning_distpart.sources.rebalance import Rebalance
from lightning_distpart.sources.scatter.distribute import distribute
from lightning_distpart.sources.scatter.source import Scattered
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.uniform import Uniform
from lightning_distpart.sources.weighted import Weighted
from lightning_distpart.trainer.auditing.callback import PartitionAudit
from lightning_distpart.trainer.datamodule import PartitionedDataModule
from lightning_distpart.trainer.predictions import gather_predictions
from lightning_distpart.trainer.samples import sample_ids
from lightning_distpart.trainer.skipping.callback import SkipBadSteps
from lightning_distpart.trainer.strategy import PartitionedDDPStrategy
from lightning_distpart.trainer.tokens import token_weight

__all__ = [
    "AuditError",
    "Balanced",
    "Bucketed",
    "CustomSource",
    "DataLeakError",
    "DatasetDistributedNondeterministic",
    "DatasetLocallyNondeterministic",
    "DistributedWeightedSampler",
    "Grouped",
    "MultiTask",
    "Packed",
    "PartitionAudit",
    "PartitionWarning",
    "PartitionedDDPStrategy",
    "PartitionedDataModule",
    "PartitionedLoader",
    "PartitionedSampler",
    "PeerMismatchError",
    "RankMismatchError",
    "Rebalance",
    "ResumeError",
    "Scattered",
    "ShardOverlapError",
    "SkipBadSteps",
    "Stream",
    "StreamError",
    "Task",
    "UnevenStepsError",
    "Uniform",
    "Weighted",
    "distribute",
    "gather_predictions",
    "graph",
    "partition_dataset",
    "preview",
    "sample_ids",
    "sample_seed",
    "testing",
    "token_weight",
]

_stand_in_for_old_names()
