"""Libraries whose data is iterated over."""

from functools import partial
from pathlib import Path

import datasets
import gymnasium
import torch
import torchdata.nodes as nodes
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.ecosystem.runs import SetUp
from tests.streams import write_tars

SIZE = 32


def tar_samples(**options):
    urls = sorted(map(str, Path().glob("*.tar")))
    return wds.WebDataset(urls, nodesplitter=wds.split_by_node, **{"shardshuffle": False} | options)


def decoded(dataset):
    return dataset.decode().to_tuple("json")


def web_shuffled(rank):
    return DataLoader(decoded(tar_samples(shardshuffle=100).shuffle(8)), batch_size=4, num_workers=2)


def web_resampled(rank):
    return DataLoader(decoded(tar_samples(resampled=True).shuffle(8)).with_epoch(16), batch_size=4)


def web_loader(rank):
    return wds.WebLoader(decoded(tar_samples()).batched(4), batch_size=None, num_workers=2)


def streamed_rows():
    rows = datasets.Dataset.from_dict({"id": range(SIZE)})
    return rows.to_iterable_dataset(num_shards=8).with_format("torch")


def split_by_node(rank, kind=DataLoader, **options):
    rows = streamed_rows().shuffle(seed=0, buffer_size=8)
    return kind(split_dataset_by_node(rows, rank=rank, world_size=2), batch_size=4, **options)


def node_pipeline(rank):
    rows = [{"id": number} for number in range(SIZE)]
    indices = nodes.SamplerWrapper(DistributedSampler(rows))
    return nodes.Loader(nodes.Mapper(nodes.Batcher(nodes.Mapper(indices, rows.__getitem__), 4), default_collate))


class Rollouts(IterableDataset):
    """Acts in an environment as it is read, with actions drawn from torch's generator."""

    def __init__(self, rank):
        self.environment, self.rank, self.steps = gymnasium.make("CartPole-v1"), rank, 0
        self.observation, _ = self.environment.reset(seed=rank)

    def __iter__(self):
        for _ in range(16):
            policy = torch.distributions.Bernoulli(logits=torch.tensor(self.observation[2] * 10))
            action = int(policy.sample())
            sample = {"id": 1000 * self.rank + self.steps, "observation": self.observation, "action": action}
            self.observation, _, terminated, truncated, _ = self.environment.step(action)
            if terminated or truncated:
                self.observation, _ = self.environment.reset()
            self.steps += 1
            yield sample


in_tars = partial(SetUp, "webdataset", ids=lambda batch: batch[0], prepare=partial(write_tars, 8, 4))

SETUPS = [
    in_tars("`split_by_node`", lambda rank: DataLoader(decoded(tar_samples()), batch_size=4)),
    in_tars("`split_by_node`, both shuffles, 2 workers", web_shuffled, repeatable=False),
    in_tars("`resampled=True`, `with_epoch`", web_resampled, draws=True, repeatable=False),
    in_tars("`WebLoader`, 2 workers", web_loader),
    SetUp("datasets", "streaming, not split", lambda rank: DataLoader(streamed_rows(), batch_size=4), healthy=False),
    SetUp("datasets", "streaming, `split_dataset_by_node`", split_by_node),
    SetUp("datasets", "streaming, `split_dataset_by_node`, 2 workers", partial(split_by_node, num_workers=2)),
    SetUp("torchdata", "`StatefulDataLoader` on a split stream", partial(split_by_node, kind=StatefulDataLoader)),
    SetUp("torchdata", "`nodes.Loader`", node_pipeline),
    SetUp("gymnasium", "rollouts in an `IterableDataset`", lambda rank: DataLoader(Rollouts(rank), batch_size=4)),
]
