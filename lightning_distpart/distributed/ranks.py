"""Which rank this process is, and what batch size that gives it."""

import sys
from dataclasses import dataclass, replace

import torch.distributed as dist

from lightning_distpart.arguments import check_batch_sizes, whole_number
from lightning_distpart.order.steps import Layout


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def resolve_rank(rank: int | None, world_size: int | None, *, size_name: str = "world_size") -> tuple[int, int]:
    """Fill in the rank and size from the process group, or as one process without one.

    Callers ask at each use, so that an object made before the launch still finds its rank after it.
    """
    grouped = (rank is None or world_size is None) and in_process_group()
    if world_size is None:
        if not grouped and (on_xla := _xla_world_size()) > 1:
            raise ValueError(
                f"XLA runs {on_xla} ranks, and there is no process group to say which this is, so all would get the "
                f"same data. Pass rank=xr.global_ordinal() and {size_name}=xr.world_size(), or use a "
                "PartitionedDataModule."
            )
        world_size = dist.get_world_size() if grouped else 1
    world_size = whole_number(size_name, world_size, minimum=1)
    if rank is None:
        if world_size > 1 and not grouped:
            raise ValueError(
                f"{size_name}={world_size} needs a rank, and there is no process group to ask. Pass rank=."
            )
        rank = dist.get_rank() if grouped else 0
    rank = whole_number("rank", rank, minimum=0)
    if rank >= world_size:
        raise ValueError(f"rank={rank} does not exist with {size_name}={world_size}. Ranks are 0 to {world_size - 1}.")
    return rank, world_size


def _xla_world_size() -> int:
    """Asking a runtime that has not started would start it, which must not happen before the launch."""
    xla = sys.modules.get("torch_xla")
    return xla.runtime.world_size() if xla is not None and xla._XLAC._xla_runtime_is_initialized() else 1


def require_divisible(virtual_devices: int, world_size: int, cause: str = "") -> None:
    if virtual_devices % world_size:
        counts = [count for count in range(1, virtual_devices + 1) if virtual_devices % count == 0]
        raise ValueError(
            f"{cause}virtual_devices={virtual_devices} cannot be shared equally among {world_size} devices. Use one of "
            f"these device counts: {', '.join(map(str, counts))}. Or set virtual_devices to a multiple of {world_size}."
        )


@dataclass(frozen=True)
class Placement:
    """The rank and batch size as the user gave them, which may leave some to be found after the launch."""

    rank: int | None
    world_size: int | None
    batch_size: int | None
    global_batch_size: int | None
    ranks_in_one: int = 1
    """The ranks whose batches this one takes together, as in a preview."""
    virtual_devices: int | None = None
    """If given, the layout is theirs. This rank does the work of several in turn, and the first has its own number."""
    unit: str = "samples"
    stands_for_real: bool = False
    """Whether the virtual devices read as real ranks would, with their own workers. So a preview needs one loader."""

    def real(self) -> tuple[int, int]:
        """Return the rank and the number of ranks."""
        return resolve_rank(self.rank, self.world_size)

    def devices(self) -> range:
        """Return the virtual ranks that this one stands for. Without virtual devices, that is its own alone."""
        rank, world_size = self.real()
        count = world_size if self.virtual_devices is None else self.virtual_devices
        if count < world_size:
            raise ValueError(
                f"virtual_devices={count} is fewer than the {world_size} devices. Use at most {count} devices, or "
                "more virtual ones."
            )
        return range(rank, count, world_size)

    def of_device(self, device: int) -> "Placement":
        """Return the placement of a real rank that stands for this virtual one alone."""
        return replace(self, rank=device, world_size=self.devices().stop)

    def layout(self) -> Layout:
        check_batch_sizes(self.batch_size, self.global_batch_size)
        devices = self.devices()
        return Layout(devices.start, devices.stop, self._size_of_each(devices.stop), self.unit)

    def _size_of_each(self, world_size: int) -> int:
        if self.batch_size is not None:
            return int(self.batch_size) * self.ranks_in_one
        if self.global_batch_size is None:
            raise ValueError(
                "No batch size. Give batch_size for each device, global_batch_size for all together, "
                "or a DataModule's eval_batch_size if only evaluation lacks one."
            )
        each, left_over = divmod(int(self.global_batch_size), world_size)
        if left_over:
            nearest = " or ".join(str(count * world_size) for count in (each, each + 1) if count)
            raise ValueError(
                f"global_batch_size={self.global_batch_size} cannot be divided among {world_size} "
                f"{'virtual ' if self.virtual_devices else ''}devices. Use {nearest}."
            )
        return each
