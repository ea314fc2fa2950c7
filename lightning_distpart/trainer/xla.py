"""Running under XLA, whose strategies start no process group and read loaders in a thread."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.audit.observe.copies import is_plain
from lightning_distpart.distributed.agreement import Team, lend_channel
from lightning_distpart.distributed.channels.tensors import TensorChannel
from lightning_distpart.distributed.ranks import in_process_group
from lightning_distpart.loading.loader import PartitionedLoader
from lightning_distpart.trainer.hooks.reads import Reads, Relay
from lightning_distpart.trainer.hooks.run import Feature
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import beneath_device_loader, shards_its_inputs


def agree_through_strategy(trainer: Trainer, cleanup: ExitStack) -> None:
    """Let the ranks of a strategy without a process group agree. Call it once they have been launched."""
    if trainer.world_size > 1 and not in_process_group():
        # The class's own, because the instance's may be wrapped in checks that make collectives themselves.
        all_gather = partial(type(trainer.strategy).all_gather, trainer.strategy)
        cleanup.callback(lend_channel(TensorChannel(all_gather, trainer.global_rank, trainer.world_size)))


class XlaSupport(Feature, Relay):
    """Takes loaders out of ``MpDeviceLoader``, and ends XLA's graph before each fetch, as that would.

    Its thread begins before a resume has set the position, runs far ahead of the steps, and can make no collective.
    Reading in the training thread still overlaps with the device's work, because ending a graph only launches it.
    """

    order = Order.XLA
    takes_out: type = PartitionedLoader
    """The class of the loaders to take out. The audit follows all."""
    _has_taken_out = False

    def around_launch(self, launch: Callable[[], None]) -> None:
        launch()
        agree_through_strategy(self.trainer, self.run.cleanup)

    def around_process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        processed = process(loader)
        inner = beneath_device_loader(processed)
        if inner is processed or not isinstance(inner, self.takes_out):
            return processed
        if shards_its_inputs(processed):
            raise ValueError(
                "An MpDeviceLoader with input_sharding reads ahead in a thread, where its batches cannot be followed. "
                "Return the loader itself, and shard the batch in transfer_batch_to_device."
            )
        self._has_taken_out = True
        return inner

    def on_loaders_ready(self, reads: Reads) -> None:
        if self._has_taken_out:
            reads.add(self)
        self._has_taken_out = False

    def fetch(self, fetch: Callable[[], Any]) -> Any:
        sys.modules["torch_xla.core.xla_model"].mark_step()
        return fetch()


def check_shared_process(trainer: Trainer, loader: PartitionedLoader) -> None:
    """TPU v2 and v3 run two ranks as threads of one process, which has one set of global generators."""
    team = Team(trainer.world_size)
    if in_process_group() or loader.num_workers:
        return
    draws = loader.source._facts().streamed or (loader.seed_samples and not is_plain(loader.source.dataset))
    if draws and len(set(team.gather((socket.gethostname(), os.getpid())))) < team.size:
        raise ValueError(
            "Several devices share one process, and so its random generators. Without workers, a stream's order and "
            "random augmentation would not be repeatable. Set num_workers to 1 or more, or for a dataset that draws "
            "nothing, seed_samples=False."
        )
