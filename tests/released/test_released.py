"""Ids, random draws and saved states are those of the release 05e306c. Never record its fixtures again."""

import io
import json
import pickle
from pathlib import Path

import pytest

from tests.ranks import run_ranks
from tests.released import cases
from tests.released.record import runs_on
from tests.sweeps import slow_except

FOLDER = Path(__file__).parent.parent / "fixtures" / "05e306c"
LAYOUTS = slow_except(cases.LAYOUTS, (2, 0))

# The Strategy now gives a rank every R-th sample in evaluation, and pads the last training step.
STRIDED = {f"{name}, eval" for name in cases.USERS_LOADERS if "batch sampler" not in name}
CORRECTED = {
    2: {*STRIDED, "a user's sampler, train"},
    3: {*STRIDED, "WeightedRandomSampler, train", "SubsetRandomSampler, train"},
}
# In a stream that runs on, the samples that fill no step now begin the next pass's first.
CARRIED = {1: set(), 2: {"sized shards as a task, train"}}
CARRIED[3] = CARRIED[2] | {"even shards with steps, train", "even shards with steps, train with the tail"}


def pinned(file):
    return json.loads((FOLDER / file).read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers"), LAYOUTS)
def test_every_source_gives_the_released_ids_draws_and_states(ranks, workers):
    expected = pinned("loaders.json")[f"{ranks} ranks, {workers} workers"]
    found = runs_on(ranks, workers, cases.run_source, cases.SOURCES)
    assert cases.differing(found, expected) == CARRIED[ranks]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers"), LAYOUTS)
def test_a_trainer_gives_the_released_ids_draws_and_checkpoints(ranks, workers):
    expected = pinned("trainers.json")[f"{ranks} ranks, {workers} workers"]
    found = runs_on(ranks, workers, cases.run_trainer, cases.IN_A_TRAINER)
    assert cases.differing(found, expected) == (CORRECTED[ranks] if ranks > 1 else set())


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_released_states_go_on_with_the_same_samples(workers):
    names = [name for name in cases.SOURCES if f"{name}, train" not in CARRIED[2]]  # see test_uneven.py for those
    saved = {name: pinned("states.json")[f"{name}, {workers} workers"] for name in names}

    def job(rank):
        return {name: cases.continuation(name, workers, entry["state"]) for name, entry in saved.items()}

    results = run_ranks(2, job)
    for name, entry in saved.items():
        found = cases.digests([result[name] for result in results], ("ids", "draws"))
        assert found == {"ids": entry["ids"], "draws": entry["draws"]}, name


UNCORRECTED = [name for name in cases.IN_A_TRAINER if f"{name}, train" not in CORRECTED[2]]


@pytest.mark.parametrize("name", slow_except(UNCORRECTED, UNCORRECTED[0]))
def test_a_released_checkpoint_goes_on_as_the_unbroken_run(name):
    """test_second_release.py has every one's continuation, also where a new run is padded and it is not."""
    path = FOLDER / f"trainer-{cases.IN_A_TRAINER.index(name)}.ckpt"

    def job(rank):
        return cases.run_trainer(name, 0)["train"], cases.run_trainer(name, 0, ckpt_path=path)["train"]

    for unbroken, resumed in run_ranks(2, job):
        assert resumed["ids"] == unbroken["ids"][cases.SAVED_AFTER :]
        assert resumed["draws"] == unbroken["draws"][cases.SAVED_AFTER :]


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return super().find_class("tests.streams" if module == "tests.streams.parts" else module, name)


@pytest.mark.parametrize("name", cases.SOURCES)
def test_a_source_that_the_release_pickled_still_runs(name):
    """``save_hyperparameters`` puts a DataModule's sources into its checkpoints."""
    source = Unpickler(io.BytesIO((FOLDER / "sources.pickle").read_bytes())).load()[name]
    old, new = cases.make_loader(name, 0, source=source), cases.make_loader(name, 0)
    assert cases.run_loader(old, 2) == cases.run_loader(new, 2)


def test_a_loader_that_the_release_pickled_goes_on_with_its_next_epoch():
    for name, old in pickle.loads((FOLDER / "loaders.pickle").read_bytes()).items():
        list(new := cases.make_loader(name, 0))
        assert cases.run_loader(old, 1, with_states=False) == cases.run_loader(new, 1, with_states=False), name
