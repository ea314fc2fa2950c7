"""`Task`: one source of a `MultiTask`, with its own batch size and ``collate_fn``, or those of a user's DataLoader."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from lightning_distpart.arguments import check_batch_sizes, function
from lightning_distpart.core.pickling import Unchangeable
from lightning_distpart.core.plan import TaskTail
from lightning_distpart.core.source import Source, source_repr
from lightning_distpart.data.copies import copy_with
from lightning_distpart.sources.adapters.stock import has_own_worker_init_fn, source_behind
from lightning_distpart.sources.bare import as_given, as_source
from lightning_distpart.sources.columns import Data
from lightning_distpart.sources.scatter.source import Scattered


class Task(Unchangeable):
    """A task of a `MultiTask`, or one of a DataModule's training sources, with its own batch size or ``collate_fn``.

    What you leave out is taken from the loader or the DataModule. A task that needs neither can be given bare.

    Args:
        source: A source, a dataset, or a DataLoader with one of PyTorch's own samplers. A DataLoader's sampling, batch
            size and ``collate_fn`` are kept, but its workers are not.
        batch_size: The samples in each device's batch of this task. Give this or ``global_batch_size``.
        global_batch_size: The samples in the batches of all ranks together. It keeps the global batches the same at any
            device count.
        collate_fn: A function that turns a list of this task's samples into a batch.

    Raises:
        TypeError: If ``source`` is `Scattered`, or a DataLoader with a custom sampler, a ``worker_init_fn`` or no batch
            size.
        ValueError: If both batch sizes are given, or one is given for a `Bucketed` source.

    Examples:
        >>> from lightning_distpart import MultiTask, PartitionedLoader, Task
        >>> source = MultiTask({"images": Task(range(4), batch_size=2), "texts": range(4)})
        >>> for batch in PartitionedLoader(source, mode="eval", batch_size=4):
        ...     print(batch["task"], batch["batch"].tolist())
        images [0, 1]
        images [2, 3]
        texts [0, 1, 2, 3]
    """

    _KEPT = ("_tail",)
    _tail: TaskTail | None = None
    """For a DataLoader: what it does with the samples that do not fill a last batch."""

    def __init__(
        self,
        source: Data,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        collate_fn: Callable[..., Any] | None = None,
    ) -> None:
        check_batch_sizes(batch_size, global_batch_size)
        if isinstance(source, DataLoader):
            loader = source
            source = _source_of(loader)
            if batch_size is None and global_batch_size is None:
                batch_size, global_batch_size = _sizes_of(loader, source)
            self._tail = "dropped" if getattr(loader.batch_sampler, "drop_last", False) else "kept"
            collate_fn = loader.collate_fn if collate_fn is None else collate_fn
        self.source = as_source(source)
        if isinstance(self.source, Scattered):
            raise TypeError(
                "A task cannot be Scattered. Give every rank the task's dataset, or use Stream.from_shards."
            )
        if self.source._facts().max_tokens and (batch_size or global_batch_size):
            raise ValueError("A Bucketed task's batches are sized by max_tokens. Leave the batch size out.")
        self.batch_size = batch_size
        self.global_batch_size = global_batch_size
        self.collate_fn = None if collate_fn is None else function("collate_fn", collate_fn)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"source": as_given(self.source)}

    def _inside(self, outer: "Task") -> "Task":
        """Return it with what it leaves out taken from the task that holds its mixture."""
        sized = self if self.batch_size or self.global_batch_size else outer
        collate_fn = self.collate_fn or outer.collate_fn
        return copy_with(
            self, batch_size=sized.batch_size, global_batch_size=sized.global_batch_size, collate_fn=collate_fn
        )

    def __repr__(self) -> str:
        return source_repr(
            self, repr(self.source), batch_size=self.batch_size, global_batch_size=self.global_batch_size
        )


if TYPE_CHECKING:
    TaskData = Any
else:
    TaskData = Task | Data


def as_task(name: object, task: object) -> Task:
    try:
        return task if isinstance(task, Task) else Task(task)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Task {name!r}: {error}") from None


def _source_of(loader: DataLoader[Any]) -> Source:
    source = getattr(loader, "source", None) or source_behind(loader)
    if not isinstance(source, Source):
        raise TypeError(
            "A task's DataLoader must have a batch size and one of PyTorch's own samplers. "
            "Pass Task(source, batch_size=..., collate_fn=...) with Weighted, Balanced or Bucketed."
        )
    if has_own_worker_init_fn(loader):
        raise TypeError(
            "A task's DataLoader has a worker_init_fn, which would not be run, because the task does not keep its "
            "workers. Give it to the DataModule or the PartitionedLoader. One that only seeds can be left out."
        )
    return source


def _sizes_of(loader: DataLoader[Any], source: Source) -> tuple[int | None, int | None]:
    if source._facts().own_batches:
        return None, None
    if (global_batch_size := vars(loader).get("global_batch_size")) is not None:
        return None, global_batch_size
    return loader.batch_sampler.batch_size, None  # type: ignore[union-attr]
