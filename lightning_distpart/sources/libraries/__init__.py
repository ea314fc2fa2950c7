"""What other libraries' streams need. None of those libraries is imported."""

from typing import Any

from lightning_distpart.runtime.epochs import tell_epoch
from lightning_distpart.runtime.tables import is_table, rows_of
from lightning_distpart.sources.libraries import hugging_face, web_dataset
from lightning_distpart.sources.libraries.hugging_face import is_hugging_face_stream
from lightning_distpart.sources.libraries.hugging_face_shards import HuggingFaceShards
from lightning_distpart.sources.libraries.pass_settings import PassSettings

__all__ = [
    "HuggingFaceShards",
    "for_pass",
    "is_hugging_face_stream",
    "is_repeatable",
    "reordered_since_version_1",
    "shard_names",
    "splits_by_rank",
]


def for_pass(iterable: Any, settings: PassSettings) -> Any:
    """Return what gives one pass over the iterable's samples. A library's own object is copied, never changed."""
    if is_hugging_face_stream(iterable):
        return hugging_face.for_pass(iterable, settings)
    if is_table(iterable):
        return rows_of(iterable)
    if web_dataset.is_web_dataset(iterable):
        iterable = web_dataset.for_pass(iterable, settings)
    tell_epoch(iterable, settings.number)
    return iterable


def reordered_since_version_1(iterable: object) -> bool:
    """Whether `for_pass` may give another order than the library's own, which states of that version rest on."""
    if is_hugging_face_stream(iterable):
        return hugging_face.may_be_reordered(iterable)
    return web_dataset.is_web_dataset(iterable) and web_dataset.may_be_reordered(iterable)


def is_repeatable(iterable: object) -> bool:
    """Whether `for_pass` makes each pass a function of its settings, as far as the library's own stages go."""
    return is_hugging_face_stream(iterable) or web_dataset.is_web_dataset(iterable)


def splits_by_rank(iterable: Any) -> bool:
    """Whether it has been told, in its library's own way, to give each rank samples of its own."""
    if is_hugging_face_stream(iterable):
        return bool(getattr(iterable, "_distributed", None))
    return web_dataset.splits_by_rank(iterable)


def shard_names(read: object, shards: list[Any]) -> list[Any]:
    """Return what each shard is, such as a path or a tuple, where the list holds only a stand-in for that."""
    if not isinstance(read, HuggingFaceShards):
        return shards
    names = read.names()
    return [names[index] for index in shards]
