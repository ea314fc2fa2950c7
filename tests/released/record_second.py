"""Writes the fixtures of 817df4b: ``python -m tests.released.record_second FOLDER``, with that release imported.

A folder that exists is never written again.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401 (one thread, and loopback)
from tests.ranks import ROOT, run_ranks
from tests.released import cases, second_cases
from tests.released.record import write_lines


def runs_on(ranks, workers):
    """Return the digests of each source, by its name and mode."""
    names = second_cases.NAMES
    results = run_ranks(ranks, lambda rank: {name: second_cases.run_source(name, workers) for name in names}, 200)
    return {
        f"{name}, {mode}": second_cases.digests([result[name][mode] for result in results])
        for name in names
        for mode in results[0][name]
    }


def continued(name, workers, state):
    return second_cases.digests(run_ranks(2, lambda rank: second_cases.continuation(name, workers, state)))


def trained(name, **options):
    """Return each rank's ids, and a digest of the draws."""
    runs = run_ranks(2, lambda rank: second_cases.run_trainer(name, **options))
    return {"ids": [run["ids"] for run in runs], "draws": second_cases.digests(runs)["draws"]}


def resumed_from_first_release(name):
    path = ROOT / "tests" / "fixtures" / "05e306c" / f"trainer-{cases.IN_A_TRAINER.index(name)}.ckpt"
    runs = run_ranks(2, lambda rank: cases.run_trainer(name, 0, ckpt_path=path)["train"])
    return cases.digests(runs, ("ids", "draws"))


def checkpoint_of(folder, name):
    return folder / f"trainer-{second_cases.IN_A_TRAINER.index(name)}.ckpt"


def saved_state(name, workers):
    state = run_ranks(2, lambda rank: second_cases.state_in_second_epoch(name, workers))[0]
    return {"state": state, "continued": continued(name, workers, state)}


def trainer_runs(folder, name):
    path = str(checkpoint_of(folder, name))
    return {"unbroken": trained(name, keep=path), "resumed": trained(name, ckpt_path=path)}


def pickled(rank):
    loaders = {name: second_cases.make_loader(name, 0) for name in second_cases.NAMES}
    for loader in loaders.values():
        list(loader)
    sources = {name: make() for name, make in second_cases.SOURCES.items()}
    objects = {"loaders": loaders, "sources": sources, "others": second_cases.objects_of_a_run()}
    return {name: pickle.dumps(value, protocol=2) for name, value in objects.items()}


def main(folder):
    folder.mkdir(parents=True)
    for name, contents in run_ranks(1, pickled)[0].items():
        (folder / f"{name}.pickle").write_bytes(contents)
    write_lines(folder / "trainers.json", {name: trainer_runs(folder, name) for name in second_cases.IN_A_TRAINER})
    write_lines(folder / "first_release.json", {name: resumed_from_first_release(name) for name in cases.IN_A_TRAINER})
    write_lines(folder / "loaders.json", {f"{r} ranks, {w} workers": runs_on(r, w) for r, w in second_cases.LAYOUTS})
    states = {f"{name}, {w} workers": saved_state(name, w) for name in second_cases.NAMES for w in (0, 2)}
    write_lines(folder / "states.json", states)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(target)
