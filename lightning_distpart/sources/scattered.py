"""Data that only rank 0 loads."""

from collections.abc import Callable
from typing import Any

from lightning_distpart.arguments import function
from lightning_distpart.sources.base import Identity, Source


class Scattered(Source):
    """Runs ``load()`` once, on global rank 0, and sends each rank its part of the dataset that it returns.

    A rank keeps its part and reshuffles it each epoch, so the global batches depend on the device count.

    Args:
        load: Returns a map-style dataset. Each sample is read once.
        transform: Runs on a sample each time it is used, seeded as ``__getitem__`` is. Put augmentation here.
    """

    def __init__(self, load: Callable[[], Any], *, transform: Callable[[Any], Any] | None = None) -> None:
        if not callable(load):
            raise TypeError(f"load must be a function that returns the dataset, not a {type(load).__name__}.")
        self._load = load
        self._transform = None if transform is None else function("transform", transform)
        self.dataset: Any = None
        """This rank's part, once it has come."""
        self._size = 0
        self._delivered_for: tuple[int, ...] | None = None

    def _identity(self) -> Identity:
        return {"source": "Scattered", "size": self._size}

    def _known_size(self) -> int | None:
        return self._size or None

    def _why_not_for_evaluation(self) -> None:
        return None
