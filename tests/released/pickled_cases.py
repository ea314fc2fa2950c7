"""Objects that the fixtures lack. ``python -m tests.released.pickled_cases FILE`` pickles them with a release."""

import inspect
import pickle
import sys
from pathlib import Path

import lightning as L
from torch.utils.data import DataLoader, SubsetRandomSampler

import lightning_distpart as package
from lightning_distpart import (
    Balanced,
    Bucketed,
    MultiTask,
    PartitionedDataModule,
    PartitionedLoader,
    PartitionedSampler,
    Rebalance,
    Stream,
    Weighted,
)
from tests.released import cases
from tests.toys import Noisy, make_trainer


class Tagged(Weighted):
    def __init__(self, tag):
        self.tag = tag
        super().__init__(Noisy(41), [1.1**index / 3 for index in range(41)])
        self._secret = 2 * tag


class Damaged(Noisy):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("unreadable")
        return super().__getitem__(index)


class Data(PartitionedDataModule):
    def __init__(self, size):
        super().__init__(Noisy(size), Noisy(7), batch_size=3, collate_fn=cases.collate, seed=3)
        self.save_hyperparameters()


def loaders():
    subset = DataLoader(Noisy(30), 3, sampler=SubsetRandomSampler(range(4, 22)), collate_fn=cases.collate)
    sources = {
        "a subclass": Tagged(4),
        "proportions": Balanced(Noisy(41), list("abcd" * 10 + "a"), proportions=[0.3, 0, 1, 0.41], num_samples=20),
        "skipping": Bucketed(Noisy(47), [20 + index for index in range(47)], max_tokens=60, on_oversize="skip"),
        "hybrid": Stream(
            range(41), rebalance=Rebalance(cases.is_rare, {0: 1, 1: 2}, method="hybrid", rate=2), transform=cases.noisy
        ),
        "custom task": MultiTask({"a": cases.Strided(Noisy(41)), "b": subset}),
    }
    made = {name: cases.make_loader(name, 0, source=source) for name, source in sources.items()}
    if "max_bad_samples" in inspect.signature(PartitionedLoader).parameters:
        made["bad samples"] = cases.make_loader("", 0, source=Damaged(20), max_bad_samples=1)
        made["counted"] = cases.make_loader("", 0, source=cases.shards(cases.UNEVEN, sizes="count", open_shards=2))
    for loader in made.values():
        list(loader)
    return made


def objects():
    L.seed_everything(5, verbose=False)
    sampler = PartitionedSampler(range(20), 2, 1, seed=3)
    sampler.set_epoch(4)
    made = {"loaders": loaders(), "sampler": sampler, "data": Data(20)}
    if hasattr(package, "SkipBadSteps"):
        made["skipping"] = package.SkipBadSteps(max_in_a_row=3)
        made["skipping"].load_state_dict({"skipped_steps": [2, 5]})
    make_trainer(default_root_dir=".").fit(cases.Noting(), made["data"])
    return made


if __name__ == "__main__":
    from tests.released import pickled_cases  # so that the pickle does not name __main__

    Path(sys.argv[1]).write_bytes(pickle.dumps(pickled_cases.objects()))
