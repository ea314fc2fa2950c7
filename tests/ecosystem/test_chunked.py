"""The StreamingDataset of litdata and of Mosaic Streaming."""

import importlib.util
import os
import sys
import uuid

import pytest
import torch

from lightning_distpart import PartitionAudit, PartitionedDataModule, Stream
from tests.audit.projects import AnyBatch
from tests.ranks import run_ranks
from tests.resumes import Learner, assert_exact_resumes
from tests.toys import fit, flat

SIZE = 60


def litdata(write=False):
    import litdata
    from litdata.streaming import Cache

    if not write:
        return litdata.StreamingDataset("chunks")
    cache = Cache("chunks", chunk_size=7)
    for index in range(SIZE):
        cache[index] = {"id": index}
    cache.done()
    cache.merge()


def mosaic(write=False):
    # Its top module imports torchvision, for ready-made vision datasets alone.
    if "streaming" not in sys.modules:
        sys.modules["streaming"] = importlib.util.module_from_spec(importlib.util.find_spec("streaming"))
    from streaming.base import MDSWriter, StreamingDataset
    from streaming.base.util import clean_stale_shared_memory

    if not write:
        # It finds the other ranks by the variables that torchrun sets.
        os.environ.update(RANK=os.environ["LOCAL_RANK"], LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
        clean_stale_shared_memory()  # of the killed ranks of the run before
        return StreamingDataset(local="chunks", batch_size=1)
    with MDSWriter(out="chunks", columns={"id": "int", "filler": "str"}, size_limit=1024) as writer:
        for index in range(SIZE):
            writer.write({"id": index, "filler": uuid.uuid4().hex * 2})


@pytest.fixture(params=[litdata, mosaic])
def make(request):
    run_ranks(1, lambda _: request.param(write=True))
    return request.param


def as_tensor(sample):
    return torch.tensor(sample["id"])


def test_ranks_with_workers_train_on_each_sample_once(make):
    def job(rank):
        source = Stream.from_shards(make(), transform=as_tensor, shuffle_buffer=8)
        data = PartitionedDataModule(source, batch_size=3, num_workers=2)
        model = fit(data, AnyBatch(), max_epochs=2, callbacks=[PartitionAudit()])
        return [batch.tolist() for batch in model.batches], model.trainer.num_training_batches

    (first, length), (second, _) = run_ranks(2, job)
    epochs = [flat(first[:10] + second[:10]), flat(first[10:] + second[10:])]
    assert length == 10 and sorted(epochs[0]) == sorted(epochs[1]) == list(range(SIZE)) and epochs[0] != epochs[1]


def test_a_resume_on_another_count_has_the_same_bits(make):
    datasets = []

    def run():
        datasets.append(datasets[0] if datasets else make())  # Mosaic allows one for a folder in a process
        source = Stream.from_shards(datasets[0], transform=as_tensor, shuffle_buffer=8)
        data = PartitionedDataModule(source, batch_size=5, virtual_devices=2, num_workers=1, seed=0)
        return Learner(), data, {"max_epochs": 2}

    assert_exact_resumes(run, saved_on=2, resumed_on=1, every=4)


def test_a_bare_one_names_the_way(make):
    def job(rank):
        with pytest.raises(TypeError, match=r"Pass Stream.from_shards\(dataset"):
            PartitionedDataModule(make(), batch_size=2)

    run_ranks(1, job)
