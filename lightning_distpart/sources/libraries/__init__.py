"""What other libraries' streams need. None of those libraries is imported."""

from typing import Any

from lightning_distpart.data.epochs import tell_epoch
from lightning_distpart.data.tables import is_table, rows_of
from lightning_distpart.sources.libraries import hugging_face, web_dataset
from lightning_distpart.sources.libraries.hugging_face import is_hugging_face_stream as is_hugging_face_stream
from lightning_distpart.sources.libraries.pass_settings import PassSettings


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


def is_repeatable(iterable: object) -> bool:
    """Whether `for_pass` makes each pass a function of its settings, as far as the library's own stages go."""
    return is_hugging_face_stream(iterable) or web_dataset.is_web_dataset(iterable)


def splits_by_rank(iterable: Any) -> bool:
    """Whether it has been told, in its library's own way, to give each rank samples of its own."""
    if is_hugging_face_stream(iterable):
        return bool(iterable._distributed)
    return web_dataset.splits_by_rank(iterable)
