"""The indices of a plain DataLoader's batches, so that the log of skipped steps can name the samples in any project."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_distpart.audit.observe.recording import IndexRecorder
from lightning_distpart.loading.driver import trainer_is_reading
from lightning_distpart.loading.inspection import has_own_iterator, is_map_style
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.hooks.reads import Reads, Relay
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.hooks.wrapper import Wrapper


class StockIndices(Feature, Relay):
    """Follows a Trainer's one training loader. It joins before the loaders are set up, because workers read ahead."""

    order = Order.SKIPPING
    _reads: Reads | None = None
    _wrapper: Wrapper | None = None

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._asked: deque[Any] = deque()
        """The indices of the batches that have been asked for, and not yet fetched."""
        self._fetched: deque[tuple[int, Any]] = deque(maxlen=2)
        """The latest batches' numbers and indices. Lightning is at most one behind."""
        run.cleanup.callback(self._leave_loader)

    def in_hand(self) -> list[Any] | None:
        fetched = self._reads and self._reads.in_hand()
        return dict(self._fetched).get(fetched.batch_idx) if fetched else None

    def on_loaders_ready(self, reads: Reads) -> None:
        if self.stage != "train" or reads is self._reads:
            return
        self._leave_loader()
        self._reads = reads
        loader, *others = reads.loaders
        is_plain = is_map_style(loader) and not isinstance(loader, PartitionedLoader) and not has_own_iterator(loader)
        if is_plain and not others and getattr(loader, "in_order", True):
            self._wrapper = Wrapper(loader, "_get_iterator", partial(self._start_recording, loader))
            reads.add(self)

    def begin_pass(self, loaders: list[Any]) -> list[Any]:
        self._asked.clear()
        return loaders

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        fetched = fetch()
        if self._asked:
            self._fetched.append((fetched[1], self._asked.popleft()))
        return fetched

    def _start_recording(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        """The iterator keeps the sampler that it was made with, so the loader has its own back at once."""
        if not trainer_is_reading.get():
            return make_iterator()
        recorder = IndexRecorder(loader)
        with recorder.listening(self._asked):
            iterator = make_iterator()
        recorder.listener = self._asked  # persistent workers begin their later passes with the same iterator
        return iterator

    def _leave_loader(self) -> None:
        self._fetched.clear()
        if self._wrapper:
            self._wrapper.remove()
