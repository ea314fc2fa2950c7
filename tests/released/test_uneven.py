"""States of the release 817df4b whose readers were in different passes go on, and lose and repeat nothing."""

import json
from pathlib import Path

import pytest

from lightning_distpart import PartitionedLoader
from tests.released.uneven_cases import CASES, DOCUMENTS, LOPSIDED, MANY, OF_RANKS, PASS, run
from tests.streams import ids_in
from tests.sweeps import slow_except

SAVED = json.loads((Path(__file__).parent.parent / "fixtures" / "817df4b" / "uneven.json").read_text())


def passes_of(state):
    location = state["location"]
    location = location["tasks"]["a"]["place"] if "tasks" in location else location
    return {location["pass"] + rank["ahead"] for rank in location["ranks"]}


@pytest.mark.parametrize("same_layout", slow_except([True, False], False))
@pytest.mark.parametrize(
    ("name", "counts"),
    [("lopsided", LOPSIDED), ("many, with workers", MANY), ("mixed by sample", MANY), ("sized", MANY)],
)
def test_every_pass_that_was_begun_is_completed(name, counts, same_layout):
    before, state = SAVED[name]["samples"], SAVED[name]["state"]
    ranks, options = (CASES[name][1], CASES[name][3]) if same_layout else (1, {})
    passes = passes_of(state)
    assert len(passes) > 1 or name == "sized"
    first = run(name, ranks, 3, state, **options)  # and once more from a state of today's format
    samples = before + first["samples"] + run(name, ranks, 200, first["state"], **options)["samples"]
    assert len(set(samples)) == len(samples)
    assert {PASS * number + id_ for number in range(max(passes) + 2) for id_ in ids_in(counts)} <= set(samples)


def test_each_presplit_rank_finishes_its_own_pass():
    before, state = SAVED["presplit"]["samples"], SAVED["presplit"]["state"]
    samples = before + run("presplit", 2, 20, state, num_workers=2)["samples"]
    assert len(set(samples)) == len(samples) and passes_of(state) == {0, 3}
    assert {*ids_in(OF_RANKS), *(3 * PASS + 1000 + id_ for id_ in range(OF_RANKS[1]))} <= set(samples)


def test_a_packed_mixture_keeps_its_larger_windows():
    before, state = SAVED["packed"]["samples"], SAVED["packed"]["state"]
    first = run("packed", 1, 5, state, virtual_devices=1)
    after = first["samples"] + run("packed", 1, 160, first["state"], virtual_devices=1)["samples"]
    assert sorted(id_ for id_ in before + after if id_ < PASS) == ids_in([DOCUMENTS] * 2)


def test_images_that_were_known_by_their_pixels_are_recognised():
    assert run("images", 1, None, SAVED["images"]["state"])["samples"] == list(range(8, 20))


def test_the_new_default_is_no_change_of_the_data():
    assert SAVED["lopsided"]["state"]["data"]["on_exhausted"] == "stop"
    loader = PartitionedLoader(CASES["lopsided"][0](), batch_size=4)
    loader.load_state_dict(SAVED["lopsided"]["state"])
    assert loader.state_dict()["version"] == 4
