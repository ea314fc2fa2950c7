"""Running one project under "ddp" and under the Strategy."""

import warnings
from dataclasses import dataclass

import lightning as L

from lightning_distpart import PartitionWarning
from tests.ranks import run_ranks
from tests.toys import Recorder, flat, make_trainer

OURS = "ddp_partitioned"
NO_INJECTION = {"use_distributed_sampler": False}


class Noting(Recorder):
    def __init__(self):
        super().__init__()
        self.contents, self.lengths = [], []

    def training_step(self, batch, batch_idx):
        self.contents.append(batch.tolist())
        self.lengths.append(self.trainer.num_training_batches)
        return super().training_step(batch, batch_idx)


@dataclass
class Run:
    trained: list
    contents: list
    places: list
    lengths: set
    evaluated: list
    warned: list

    @property
    def ids(self):
        return flat(self.trained)


class SavesAt(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint("saved.ckpt")


def run(train, val=None, *, strategy=OURS, model=None, ckpt_path=None, **options):
    model = model or Noting()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(strategy=strategy, **options).fit(model, train, val, ckpt_path=ckpt_path)
    warned = [str(warning.message) for warning in caught if warning.category is PartitionWarning]
    return Run(model.trained, model.contents, model.places, set(model.lengths), model.evaluated, warned)


def under_both(make, **options):
    """Return the ranks' runs under "ddp", and those under the Strategy. ``make`` takes the rank."""
    ranks = run_ranks(2, lambda rank: [run(make(rank), strategy=name, **options) for name in ("ddp", OURS)])
    return zip(*ranks, strict=True)


def unbroken_and_resumed(make, step, **options):
    def job(rank):
        unbroken = run(make(rank), callbacks=[SavesAt(step)], **options)
        return unbroken, run(make(rank), ckpt_path="saved.ckpt", **options)

    return run_ranks(2, job)


def ids_of_all(runs):
    return sorted(flat(one.ids for one in runs))
