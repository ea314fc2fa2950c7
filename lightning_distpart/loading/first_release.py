"""Opening what earlier releases pickled, as ``save_hyperparameters`` does into a checkpoint.

Such a pickle names modules that no longer exist. They are stood in for. A `PartitionedLoader` of the first release is
made anew from its arguments.
"""

import sys
from dataclasses import fields
from types import ModuleType
from typing import Any

from lightning_distpart.runtime.ledger import Ledger
from lightning_distpart.runtime.pool import Shortfall
from lightning_distpart.runtime.ranks import Placement
from lightning_distpart.runtime.state import Cursor
from lightning_distpart.sources.scatter.transfer import Samples
from lightning_distpart.sources.stream import Stream
from lightning_distpart.sources.stream.kinds import PlainStream, PresplitStream, ShardedStream, StreamOptions
from lightning_distpart.sources.stream.plans import SplitPlan, WholePlan

_SCHEDULES = {
    "schedule": ("IndexSchedule", "ScheduledBatches"),
    "feeds.indexed": ("TaskSchedule",),
    "feeds.bucketed": ("BucketedSchedule",),
    "feeds.multitask": ("MultiTaskSchedule",),
    "scatter.schedule": ("ScatteredSchedule",),
    "feeds.streams": ("StreamSchedule",),
}
_KEPT = (
    *(
        "mode",
        "batch_size",
        "global_batch_size",
        "rank",
        "world_size",
        "seed",
        "drop_last",
        "num_workers",
        "collate_fn",
    ),
    *(
        "seed_samples",
        "on_data_change",
        "persistent_workers",
        "pin_memory",
        "prefetch_factor",
        "timeout",
        "worker_init_fn",
    ),
)


class _Attributes:
    """Takes the attributes of an object whose class is gone."""


class _MixedShardsPlan(WholePlan):
    """Becomes the plan that its source has now."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = WholePlan if state["context"].placement.virtual_devices is None else SplitPlan  # type: ignore[assignment]
        vars(self).update(state)


def _stream_state(state: dict[str, Any]) -> dict[str, Any]:
    """The first release pickled all three kinds of stream as one class."""
    options = StreamOptions(**{field.name: state.pop(f"_{field.name}") for field in fields(StreamOptions)})
    dataset, shards, sizes, presplit = (state.pop(name) for name in ("dataset", "_shards", "_sizes", "_presplit"))
    if shards is not None:
        return {**state, "_kind": ShardedStream(shards, dataset, sizes, options)}
    return {**state, "_kind": (PresplitStream if presplit else PlainStream)(dataset, options)}


def _set_stream_state(stream: Stream, state: dict[str, Any]) -> None:
    vars(stream).update(state if "_kind" in state else _stream_state(dict(state)))


def loader_arguments(state: dict[str, Any]) -> dict[str, Any]:
    context = state["_DataLoader__multiprocessing_context"]
    return {"source": state["source"], "multiprocessing_context": context, **{name: state[name] for name in _KEPT}}


def _stand_in(name: str, **classes: type) -> None:
    module = sys.modules[f"lightning_distpart.{name}"] = ModuleType(f"lightning_distpart.{name}")
    vars(module).update(classes)


Stream.__setstate__ = _set_stream_state  # type: ignore[attr-defined]
_stand_in("runtime.library_seeding", DatasetTransforms=_Attributes, HeldTransforms=_Attributes, _Pipeline=_Attributes)
_stand_in("sources.stream.mixed_shards", MixedShardsPlan=_MixedShardsPlan)
_stand_in("runtime.notes", Shortfall=Shortfall)
_stand_in("loading.ledger", Ledger=Ledger)
_stand_in("loading.ranks", Placement=Placement)
_stand_in("loading.state", Cursor=Cursor)
_stand_in("loading.scatter.transfer", Samples=Samples)
for _module, _names in _SCHEDULES.items():
    _stand_in(f"loading.{_module}", **dict.fromkeys(_names, _Attributes))
