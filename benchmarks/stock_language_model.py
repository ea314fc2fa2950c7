"""The language-model example with a stock DataLoader: each rank streams its own files."""

import json
from collections.abc import Iterator
from itertools import count, cycle
from pathlib import Path
from random import Random
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart.examples import language_model as example

OPEN_SHARDS = 16
"""For each domain, over all ranks, so that a batch does not come from one file."""


def documents_of(shards: list[Path], random: Random) -> Iterator[str]:
    while True:
        for shard in random.sample(shards, len(shards)):
            yield from map(json.loads, shard.read_text().splitlines())


def shuffled_documents(files: list[Path], random: Random) -> Iterator[str]:
    shards = [path for number, path in enumerate(files) if number % example.HOLD_OUT_EVERY]
    groups = range(dist.get_rank(), OPEN_SHARDS, dist.get_world_size())
    readers = [documents_of(shards[group::OPEN_SHARDS], random) for group in groups]
    buffer = []
    for reader in cycle(readers):
        buffer.append(next(reader))
        if len(buffer) > example.SHUFFLE_BUFFER * len(readers):
            yield buffer.pop(random.randrange(len(buffer)))


def packed_rows(documents: Iterator[str]) -> Iterator[dict[str, torch.Tensor]]:
    """Join the documents, and cut them into rows with the fields that the model takes."""
    row: list[tuple[int, int, int, int]] = []
    for number, document in enumerate(documents):
        positions = count()
        for token in example.tokenise(document)["input_ids"]:
            position = next(positions)
            row.append((token, token if position else -100, position, number))
            if len(row) == example.CONTEXT:
                yield dict(zip(("input_ids", "labels", "position_ids", "seq_idx"), torch.tensor(row).T, strict=True))
                row, positions = [], count()


class Mixture(IterableDataset[Any]):
    def __init__(self, domains: list[list[Path]], weights: list[float]) -> None:
        self.domains, self.weights = domains, weights

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        random = Random(dist.get_rank())
        rows = [packed_rows(shuffled_documents(domain, random)) for domain in self.domains]
        while True:
            yield next(random.choices(rows, self.weights)[0])


class StockModel(example.LanguageModel):
    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss, _ = self.loss(batch)
        self.log("train_loss", loss, sync_dist=True)
        return loss


def main() -> None:
    options = example.parse_options()
    L.seed_everything(0)
    domains = options.files
    mixture = Mixture(list(domains.values()), options.weights)
    loader = DataLoader(mixture, batch_size=example.GLOBAL_BATCH_SIZE // options.devices)
    example.fit(options, StockModel(list(domains)), loader)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
