"""One dataset or loader, or a list or dict of them."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Dataset

from lightning_distpart.runtime.foreign import is_from
from lightning_distpart.runtime.source import AnySource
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


def _datasets_among(data: Any) -> list[bool]:
    if not isinstance(data, list | tuple):
        return []
    one_of_each_class = {type(item): item for item in data}  # a list of samples may be long
    verdicts = {kind: _is_never_a_sample(item) for kind, item in one_of_each_class.items()}
    return [verdicts[type(item)] for item in data]


def _is_never_a_sample(item: object) -> bool:
    hugging_face = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return isinstance(item, AnySource | Dataset | DataLoader) or is_from(item, "datasets", *hugging_face)


def single_source(data: Any) -> Any:
    is_dict_of_datasets = isinstance(data, Mapping) and 0 not in data
    if is_dict_of_datasets or any(_datasets_among(data)):
        raise TypeError(
            f"train takes one dataset, not a {type(data).__name__} of them. Use MultiTask or ConcatDataset."
        )
    return data


def for_each_source(split: str, data: Any, make: Callable[[Any], Any]) -> Any:
    """Apply ``make`` to each source in evaluation data, keeping the shape of a list or dict of them."""
    if isinstance(data, Mapping):
        if not data:
            raise ValueError(f"{split} is an empty dict. Give at least one dataset, or None.")
        if nested := [name for name, source in data.items() if any(_datasets_among(source))]:
            raise TypeError(f"{split}[{nested[0]!r}] is a list of datasets. Give each one a key of its own.")
        return {name: make(source) for name, source in data.items()}
    are_datasets = _datasets_among(data)
    if not any(are_datasets):
        return make(data)
    if not all(are_datasets):
        index = are_datasets.index(False)
        raise TypeError(
            f"{split} mixes datasets with other things: item {index} is a {type(data[index]).__name__}. "
            "For several loaders, make every item a Dataset or a source, as in Uniform(samples), or use a dict."
        )
    return [make(source) for source in data]
