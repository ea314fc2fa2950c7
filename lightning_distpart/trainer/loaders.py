"""One dataset or loader, or a list or dict of them."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset

from lightning_distpart.core.source import AnySource
from lightning_distpart.data.foreign import is_from
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.sources.multitask.task import Task, as_task
from lightning_distpart.trainer.internals.loaders import loader_prefix
from lightning_distpart.trainer.namespaces import in_each


def flatten(loaders: Any) -> list[Any]:
    """Return the loaders in Lightning's order, which ``dataloader_idx`` counts."""
    if loaders is None:
        return []
    if isinstance(loaders, in_each("utilities.CombinedLoader")):
        return loaders.flattened  # type: ignore[no-any-return]
    if isinstance(loaders, Mapping | list | tuple):
        return CombinedLoader(loaders).flattened
    return [loaders]


def our_loaders(loaders: Any) -> list[PartitionedLoader]:
    return [loader for loader in flatten(loaders) if isinstance(loader, PartitionedLoader)]


def stage_loaders(trainer: Trainer) -> list[Any]:
    """Return the loaders of the stage that is under way."""
    stage = loader_prefix(trainer)
    return flatten(trainer.train_dataloader if stage == "train" else getattr(trainer, f"{stage}_dataloaders"))


def _holds_datasets(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return False
    one_of_each_class = {type(item): item for item in data}  # a list of samples may be long
    return any(map(_is_never_a_sample, one_of_each_class.values()))


def _is_never_a_sample(item: object) -> bool:
    hugging_face = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return isinstance(item, AnySource | Task | Dataset | DataLoader) or is_from(item, "datasets", *hugging_face)


def training_tasks(data: Any) -> dict[Any, Task] | None:
    """Return the sources of a dict by their names, or None for the data of one source."""
    if _holds_datasets(data):
        raise TypeError(
            "train takes one dataset, not a list of them. For a batch of each in every step, give a "
            "dict. To mix them, use MultiTask or ConcatDataset."
        )
    if not isinstance(data, Mapping) or (0 in data and not _is_never_a_sample(data[0])):
        return None
    if not data or is_from(data, "datasets"):
        raise TypeError(f"train is a dict of {list(data)}. Give the training data alone.")
    rows = {
        () if _is_never_a_sample(column) else (getattr(column, "shape", None) or ())[:1] for column in data.values()
    }
    if len(data) > 1 and len(rows) == 1 and all(rows):
        raise TypeError(
            f"train holds arrays of one length, {list(data)}, whose rows would be shuffled apart. For the fields of "
            "one dataset, use TensorDataset. For sources of their own, put each into Uniform(...)."
        )
    # Sorted, because a loader's seed and its place in a checkpoint go by its number.
    return {name: as_task(name, data[name]) for name in sorted(data, key=str)}


def for_each_source(split: str, data: Any, make: Callable[[Any], Any]) -> Any:
    """Apply ``make`` to each source in evaluation data, keeping the shape of a list or dict of them."""
    if isinstance(data, Mapping):
        if not data or any(map(_holds_datasets, data.values())):
            raise TypeError(f"{split} is a dict, so it needs at least one key, and one dataset for each.")
        return {name: make(source) for name, source in data.items()}
    if not _holds_datasets(data):
        return make(data)
    if not all(map(_is_never_a_sample, data)):
        raise TypeError(
            f"{split} mixes datasets with other things. For several loaders, make every item a Dataset or a source, as "
            "in Uniform(samples), or use a dict."
        )
    return list(map(make, data))
