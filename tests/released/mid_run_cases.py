"""Checkpoints whose hyperparameters hold objects of ours, and through those the whole Trainer in the middle of a run.

Run this file with a release on the path to record them: ``python -m tests.released.mid_run_cases FOLDER``.
"""

import sys
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import lightning_distpart as package
import tests.conftest  # noqa: F401 (one thread, and loopback)
from tests.ranks import run_ranks
from tests.toys import Noisy, Recorder, make_trainer


class Holds(Recorder):
    def __init__(self, held):
        super().__init__()
        self.save_hyperparameters(logger=False)


def with_the_datamodule(as_first_release):
    virtual = {} if as_first_release else {"virtual_devices": 4}
    data = package.PartitionedDataModule(Noisy(48), range(100, 105), batch_size=2, seed=1, **virtual)
    callbacks = [package.PartitionAudit(), *([package.SkipBadSteps()] if virtual else [])]
    return Holds([data, *callbacks]), data, {"callbacks": callbacks}


def with_the_strategy(as_first_release):
    strategy = package.PartitionedDDPStrategy(seed=1)
    callbacks = [package.PartitionAudit()]
    return Holds([strategy, *callbacks]), DataLoader(Noisy(48), 2, True), {"strategy": strategy, "callbacks": callbacks}


CASES = {"datamodule": with_the_datamodule, "strategy": with_the_strategy}


def trained(name, *, saved_in=None, ckpt_path=None, as_first_release=False):
    """Return this rank's batches."""
    model, data, options = CASES[name](as_first_release)
    if saved_in is not None:
        saving = ModelCheckpoint(saved_in, f"{name} {{step}}", every_n_train_steps=3, save_top_k=-1)
        options = {**options, "callbacks": [*options["callbacks"], saving], "enable_checkpointing": True}
    make_trainer(max_steps=5, **options).fit(model, data, ckpt_path=ckpt_path, **LOADING)
    return model.trained


LOADING = {"weights_only": False} if "weights_only" in make_trainer().fit.__code__.co_varnames else {}

if __name__ == "__main__":
    from tests.released.mid_run_cases import trained as importable

    for case in CASES:
        options = {"saved_in": Path(sys.argv[1]).absolute(), "as_first_release": not hasattr(package, "SkipBadSteps")}
        run_ranks(2, lambda rank, case=case, options=options: importable(case, **options))
