"""Other libraries' loaders under "ddp", the audit and the Strategy, judged by rule."""

import math

import pytest

from tests.ecosystem import table
from tests.ecosystem.runs import EPOCHS, ids_in_epoch, resumed_exactly, run_every_way, steps_in_epochs, warned
from tests.ecosystem.setups import images, samplers, streams

SETUPS = sorted([*images.SETUPS, *samplers.SETUPS, *streams.SETUPS], key=lambda setup: setup.library.lower())
each_setup = pytest.mark.parametrize("setup", SETUPS, ids=str)


@pytest.fixture(scope="module")
def results_of(tmp_path_factory):
    """Runs a set-up once, for all the tests, in a folder of its own."""
    known = {}

    def results(setup):
        if setup not in known:
            known[setup] = None
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(tmp_path_factory.mktemp("setup"))
                known[setup] = run_every_way(setup)
        assert known[setup], f"{setup} did not finish in an earlier test"
        return known[setup]

    return results


def assert_ended_together(runs):
    assert not any(run.error for run in runs), runs[0].trace or runs[1].trace
    assert steps_in_epochs(runs[0]) == steps_in_epochs(runs[1])


def assert_finished(runs):
    assert_ended_together(runs)
    assert all(steps_in_epochs(runs[0]))


def ranks_share_their_samples(runs):
    return sorted(ids_in_epoch(runs[:1], 0)) == sorted(ids_in_epoch(runs[1:], 0))


@each_setup
def test_the_setup_is_what_it_claims_under_ddp(setup, results_of):
    runs = results_of(setup)["ddp"]
    assert_finished(runs)
    if not setup.healthy:
        assert ranks_share_their_samples(runs)
    elif setup.draws:
        assert runs[0].steps != runs[1].steps
    else:
        assert len(set(ids_in_epoch(runs, 0))) == len(ids_in_epoch(runs, 0))


@each_setup
@pytest.mark.parametrize("way", ["ddp", "strategy"])
def test_the_audit_changes_no_healthy_run_and_reports_a_faulty_one(way, setup, results_of):
    plain, audited = results_of(setup)[way], results_of(setup)[f"{way}, audited"]
    if not setup.healthy and ranks_share_their_samples(plain):
        assert "overlap" in dict(audited[0].findings), audited[0].trace
        return
    assert_finished(audited)
    for without, with_audit in zip(plain, audited, strict=True):
        assert steps_in_epochs(with_audit) == steps_in_epochs(without)
        assert with_audit.steps == without.steps or not setup.repeatable


@each_setup
def test_the_strategy_does_no_harm(setup, results_of):
    stock, ours = results_of(setup)["ddp"], results_of(setup)["strategy"]
    assert_finished(ours)
    assert table.strategy_does(ours) != "says nothing"
    assert math.isfinite(ours[0].length) or not math.isfinite(stock[0].length)
    if setup.healthy:
        assert steps_in_epochs(ours[0]) == steps_in_epochs(stock[0])
        assert ours[0].length == stock[0].length or not math.isfinite(stock[0].length)
        assert ours[0].steps != ours[1].steps
    for epoch in range(EPOCHS):
        expected, got = ids_in_epoch(stock, epoch), ids_in_epoch(ours, epoch)
        if not setup.draws:
            assert set(got) >= set(expected) and len(got) <= len(expected)
        elif setup.healthy:
            assert len(got) >= len(expected)


@each_setup
def test_a_resume_is_exact_or_says_that_it_is_not(setup, results_of):
    results = results_of(setup)
    # Not every epoch need have steps: a StatefulDataLoader on a stream resumes as empty, under "ddp" too.
    assert_ended_together(results["resumed"])
    assert resumed_exactly(results) or warned(results["resumed"], "resume")


@each_setup
def test_the_audit_finds_nothing_where_the_strategy_has_made_all_exact(setup, results_of):
    results = results_of(setup)
    is_exact = table.strategy_does(results["strategy"]) == "upgraded" and resumed_exactly(results)
    assert not (is_exact and results["strategy, audited"][0].findings)


@pytest.mark.timeout(900)  # run by itself, it has to run every set-up
def test_the_manual_has_these_results(results_of, request):
    rows = [table.row_of(setup, results_of(setup)) for setup in SETUPS]
    if request.config.getoption("--rewrite-table", default=False):
        table.rewrite_page(rows, dict.fromkeys(setup.library for setup in SETUPS))
    assert table.rows_on_page() == rows, "If the change is meant, run make test-ecosystem ARGS=--rewrite-table"
