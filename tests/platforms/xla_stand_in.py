"""What XLA is to a data loader, without torch_xla: ranks with no process group, and a thread that reads far ahead.

tests/xla runs the real thing.
"""

import os
import queue
import sys
import threading
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy

from tests.toys import make_trainer

graphs_ended = []


class MpDeviceLoader:
    """Like torch_xla's, it has no ``sampler``, and begins to read when ``iter`` is called."""

    def __init__(self, loader, **options):
        self._loader, self._parallel_loader_kwargs = loader, options

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        batches = queue.Queue(12)
        threading.Thread(target=self._read, args=(batches,), daemon=True).start()
        return (batch for (batch,) in iter(batches.get, ()))

    def _read(self, batches):
        try:
            for batch in self._loader:
                batches.put((batch,))
        finally:
            batches.put(())


class WithoutAProcessGroup(ParallelStrategy):
    """Its collectives go over a gloo group that torch.distributed knows nothing of. Only one thread may make them."""

    root_device, is_distributed = torch.device("cpu"), True

    def __init__(self, group):
        environment = LightningEnvironment()
        environment.set_global_rank(group.rank())
        environment.set_world_size(group.size())
        super().__init__()
        self.cluster_environment, self._group, self._thread = environment, group, threading.current_thread()

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader):
        return dataloader if isinstance(dataloader, MpDeviceLoader) else MpDeviceLoader(dataloader)

    def all_gather(self, tensor, group=None, sync_grads=False):
        assert threading.current_thread() is self._thread
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            parts = [torch.empty_like(tensor, device="cpu") for _ in range(self.world_size)]
        self._group.allgather([parts], [tensor.cpu()]).wait()
        return torch.stack(parts).to(tensor.device)

    def reduce(self, tensor, group=None, reduce_op="mean"):
        total = WithoutAProcessGroup.all_gather(self, torch.as_tensor(tensor).clone()).sum(0)
        return total / self.world_size if reduce_op == "mean" else total

    def barrier(self, name=None):
        self._group.barrier().wait()

    def broadcast(self, obj, src=0):
        return obj  # all ranks of these tests work out the same paths

    def model_to_device(self):
        pass


def xla_trainers(rank):
    sys.modules["torch_xla.core.xla_model"] = SimpleNamespace(mark_step=lambda: graphs_ended.append(None))
    return trainers_with(WithoutAProcessGroup, rank, 2)


def trainers_with(strategy, rank, size):
    """Return a function that makes Trainers for this rank. Call it once in each."""
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), size, rank == 0)
    group = dist.ProcessGroupGloo(store, rank, size)
    return lambda **options: make_trainer(**{"devices": size, "strategy": strategy(group)} | options)
