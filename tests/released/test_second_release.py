"""Ids, random draws and saved states are those of the release 817df4b. Never record its fixtures again."""

import json
import pickle
from pathlib import Path

import pytest

from lightning_distpart import PartitionAudit
from tests.released import cases, second_cases
from tests.released.record_second import checkpoint_of, continued, resumed_from_first_release, runs_on, trained
from tests.sweeps import slow_except
from tests.toys import flat, make_trainer

FOLDER = Path(__file__).parent.parent / "fixtures" / "817df4b"
LAYOUTS = slow_except(second_cases.LAYOUTS, (2, 0))
REORDERED = [
    "unshuffled",
    "a list of indices",
    "shuffled, unseeded",
    "stream with its own generator",
    "stream that splits by worker",
    "stream that splits by rank, declared",
]
PADDED = ["shuffled, with a short last step", "a user's sampler"]
IN_ONE_PASS = [
    "lopsided shards on virtual devices",
    "lopsided shards",
    "lopsided shards as a task",
    "sized shards as a task",
]
"""Their ranks now begin a pass together, with the last one's tail. test_uneven.py has such saved runs."""
CORRECTED = [
    "lopsided shards",
    *REORDERED,
    *PADDED,
    "shuffled, no injection",
    "two loaders",
    "stream that shuffles, unseeded",
    "stream that splits by rank",
    "uniform, unseeded",
]
"""New runs of these differ from the release's, for a reason that CHANGELOG.md gives. Saved runs go on as they did."""


def pinned(file):
    return json.loads((FOLDER / file).read_text())


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers"), LAYOUTS)
def test_every_source_gives_the_released_ids_draws_and_states(ranks, workers):
    changed = cases.differing(runs_on(ranks, workers), pinned("loaders.json")[f"{ranks} ranks, {workers} workers"])
    expected = {1: IN_ONE_PASS[:1], 2: IN_ONE_PASS, 3: [*IN_ONE_PASS, "even shards with steps"]}[ranks]
    assert changed == {f"{name}, train" for name in expected}


@pytest.mark.parametrize("workers", slow_except([0, 2], 0))
@pytest.mark.parametrize(
    "name",
    slow_except(
        [name for name in second_cases.NAMES if name not in IN_ONE_PASS],
        "shards",
        "grouped",
        "packed shards",
        "bucketed stream",
        "mixed by sample on virtual devices",
    ),
)
def test_released_states_go_on_with_the_same_samples(name, workers):
    entry = pinned("states.json")[f"{name}, {workers} workers"]
    assert continued(name, workers, entry["state"]) == entry["continued"]


def test_the_states_hold_ranks_that_are_in_different_passes():
    state = pinned("states.json")["lopsided shards, 0 workers"]["state"]
    assert state["version"] == 2 and len({rank.get("ahead", 0) for rank in state["location"]["ranks"]}) == 2


@pytest.mark.parametrize(
    "name",
    slow_except([name for name in second_cases.IN_A_TRAINER if name not in CORRECTED], "shuffled", "shards, virtual"),
)
def test_a_trainer_gives_the_released_ids_and_draws(name):
    assert trained(name) == pinned("trainers.json")[name]["unbroken"]


@pytest.mark.parametrize("name", slow_except(REORDERED, "unshuffled"))
def test_a_corrected_order_has_the_released_samples(name):
    new, old = trained(name)["ids"], pinned("trainers.json")[name]["unbroken"]["ids"]
    assert new != old and sorted(flat(flat(new))) == sorted(flat(flat(old)))


@pytest.mark.parametrize("name", slow_except(PADDED, PADDED[0]))
def test_padding_only_adds_a_sample_to_the_short_batches(name):
    pairs = list(zip(flat(trained(name)["ids"]), flat(pinned("trainers.json")[name]["unbroken"]["ids"]), strict=True))
    assert all(new[-len(old) :] == old and len(new) == 3 for new, old in pairs) and any(
        new != old for new, old in pairs
    )


@pytest.mark.slow
def test_the_first_of_two_loaders_keeps_its_order():
    new, old = trained("two loaders")["ids"], pinned("trainers.json")["two loaders"]["unbroken"]["ids"]
    assert [batches[::2] for batches in new] == [batches[::2] for batches in old]


@pytest.mark.parametrize(
    "name",
    slow_except(second_cases.IN_A_TRAINER, "unshuffled", "a user's sampler", "stream with workers", "lopsided shards"),
)
def test_a_released_checkpoint_goes_on_as_it_did(name):
    new, old = trained(name, ckpt_path=checkpoint_of(FOLDER, name)), pinned("trainers.json")[name]["resumed"]
    if name == "stream with its own generator":  # which is seeded from the next pass on
        assert [batches[:5] for batches in new["ids"]] == [batches[:5] for batches in old["ids"]]
        assert sorted(flat(flat(batches[5:] for batches in new["ids"]))) == list(range(42))
    elif name == "lopsided shards":  # what is left of the ranks' passes is shared out again
        assert [list(map(len, batches)) for batches in new["ids"]] == [
            list(map(len, batches)) for batches in old["ids"]
        ]
    else:
        assert new == old


@pytest.mark.parametrize("name", slow_except(cases.IN_A_TRAINER, cases.IN_A_TRAINER[-1]))
def test_so_does_a_checkpoint_of_the_first_release(name):
    assert resumed_from_first_release(name) == pinned("first_release.json")[name]


@pytest.mark.slow
def test_a_source_that_the_release_pickled_still_runs():
    for name, source in unpickled("sources").items():
        old, new = second_cases.make_loader(name, 0, source=source), second_cases.make_loader(name, 0)
        assert cases.run_loader(old, 2) == cases.run_loader(new, 2), name


@pytest.mark.slow
def test_a_loader_that_the_release_pickled_goes_on_with_its_next_epoch():
    for name, old in unpickled("loaders").items():
        list(new := second_cases.make_loader(name, 0))
        if name in IN_ONE_PASS:
            new.load_state_dict(old.state_dict())
        assert cases.run_loader(old, 1, with_states=False) == cases.run_loader(new, 1, with_states=False), name


def test_the_other_objects_that_the_release_pickled_still_work():
    old, new = unpickled("others"), second_cases.objects_of_a_run()
    assert list(old["sampler"]) == list(new["sampler"])
    assert isinstance(old["audit"], PartitionAudit) and len(old["audit"].report.passes) == 2
    models = second_cases.Noting(), second_cases.Noting()
    for model, objects in zip(models, (old, new), strict=True):
        make_trainer(callbacks=[objects["audit"]]).fit(model, objects["DataModule"])
    assert models[0].runs == models[1].runs and len(old["audit"].report.passes) == 4
