"""Streams that run on, whose order has changed since 817df4b: what each gave in that release, and its state.

``python -m tests.released.uneven_cases FILE``, with that release imported, writes the fixture, once.
"""

import io
import itertools
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import tests.conftest  # noqa: F401 (one thread, and loopback)
from lightning_distpart import MultiTask, Packed, PartitionedLoader, Stream
from tests.ranks import run_ranks
from tests.released.cases import plain
from tests.released.record import write_lines
from tests.streams import numbers
from tests.toys import flat

PASS = 10**5
LOPSIDED, MANY, OF_RANKS = [70, 5, 6], [40, 3, 4, 5, 6, 7, 2], [50, 9]
DOCUMENTS = 900


class Labelled:
    """A sample is its pass's number times PASS, plus its id."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __call__(self, shard=None):
        shard = shard or (dist.get_rank(), OF_RANKS[dist.get_rank()])
        return [PASS * self.epoch + number for number in numbers(shard)]


def shards(counts, **options):
    return Stream.from_shards(list(enumerate(counts)), Labelled(), shuffle_buffer=8, **options)


def mixed(source):
    return MultiTask({"a": source}, weights=[1], steps_per_epoch=1000, mix="sample")


def images():
    from PIL import Image

    for number in range(20):
        Image.fromarray(np.full((4, 4), number, np.uint8)).save(file := io.BytesIO(), "PNG")
        yield Image.open(file)


CASES = {  # a source, ranks, steps, and the loader's options
    "lopsided": (lambda: shards(LOPSIDED, steps_per_epoch=1000), 3, 9, {}),
    "many, with workers": (lambda: shards(MANY, steps_per_epoch=1000), 2, 17, {"num_workers": 2}),
    "mixed by sample": (lambda: mixed(shards(MANY)), 2, 14, {"virtual_devices": 2}),
    "sized": (lambda: shards(MANY, sizes=MANY, steps_per_epoch=1000), 2, 5, {"num_workers": 2}),
    "presplit": (lambda: Stream(Labelled(), presplit=True, steps_per_epoch=1000), 2, 7, {"num_workers": 2}),
    "packed": (
        lambda: mixed(Packed(shards([DOCUMENTS] * 2, transform=lambda number: [number] * 2), 4)),
        1,
        70,
        {"virtual_devices": 1},
    ),
    "images": (lambda: Stream(images, transform=lambda image: image.getpixel((0, 0))), 1, 2, {}),
}


def ids_in_batch(batch):
    batch = batch["batch"] if isinstance(batch, dict) else batch
    return sorted({*batch["input_ids"][batch["seq_idx"] >= 0].tolist()}) if isinstance(batch, dict) else batch.tolist()


def run(name, ranks, steps, state=None, **options):
    """Return the samples of all ranks in so many steps, and the state after them."""

    def job(rank):
        loader = PartitionedLoader(CASES[name][0](), batch_size=4, **options)
        if state is not None:
            loader.load_state_dict(state)
        return flat(map(ids_in_batch, itertools.islice(loader, steps))), plain(loader.state_dict())

    samples, states = zip(*run_ranks(ranks, job), strict=True)
    return {"samples": flat(samples), "state": states[0]}


if __name__ == "__main__":
    target = Path(sys.argv[1])
    assert not target.exists()
    write_lines(
        target, {name: run(name, ranks, steps, **options) for name, (_, ranks, steps, options) in CASES.items()}
    )
