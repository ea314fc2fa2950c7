"""The collectives of a team, over gloo and over the store."""

import os
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart import PartitionAudit, SkipBadSteps
from lightning_distpart.distributed import agreement, timeouts
from lightning_distpart.distributed.agreement import SkipCheck, Team
from lightning_distpart.distributed.watching import brief_watch
from tests.ranks import run_ranks, uses_gloo
from tests.toys import fit


@pytest.fixture(params=["gloo", pytest.param("store", marks=pytest.mark.filterwarnings("ignore"))])
def on_three_ranks(request):
    def run(job):
        def placed(rank):
            if request.param == "store":
                os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
            result = job(rank)
            assert uses_gloo() == (request.param == "gloo")
            return result

        return run_ranks(3, placed)

    return run


def test_notes_of_any_size_and_errors_reach_every_rank(on_three_ranks):
    sizes = [*range(490, 510), 5 * 10**6]  # around the end of a slot, and more than the store takes at once

    def job(rank):
        team = Team(3)
        with pytest.raises(ZeroDivisionError):
            team.exchange(lambda: (None, 1 / (rank - 1)))
        of_sizes = [team.exchange(lambda n=size: (None, "x" * n * rank))[1] for size in sizes]
        return [list(map(len, notes)) for notes in of_sizes], team.from_first(rank), team.gather_on_first(rank)

    lengths = [[0, size, 2 * size] for size in sizes]
    assert on_three_ranks(job) == [(lengths, 0, [0, 1, 2]), (lengths, 0, None), (lengths, 0, None)]


def test_what_is_under_way_keeps_apart_from_later_collectives_and_outlasts_a_late_rank(on_three_ranks):
    def job(rank):
        team = Team(3)
        team.gather(None)
        time.sleep(0.1 * (rank == 1))
        team.start_vote(128)  # nobody waits for it
        vote = team.start_vote(1 << rank)
        large = team.start_exchange(lambda: (-rank, "x" * 2000 * rank))
        failed = team.start_exchange(lambda: (None, 1 / rank))
        highest = team.combine(np.array([rank, -rank], np.int32), dist.ReduceOp.MAX).tolist()
        with pytest.raises(ZeroDivisionError):
            failed()
        assert large() == (-rank, ["", "x" * 2000, "x" * 4000])
        return highest, team.gather(rank), vote(), vote()

    assert on_three_ranks(job) == [([2, 0], [0, 1, 2], 7, 7)] * 3


def test_starting_an_exchange_waits_for_no_other_rank():
    def job(rank):
        Team(2).gather(None)
        if rank:
            dist.barrier()
        collect = Team(2).start_exchange(lambda: (None, rank))
        if not rank:
            dist.barrier()
        return collect()[1]

    assert run_ranks(2, job, timeout=30) == [[0, 1]] * 2


def test_after_a_long_note_the_next_needs_no_second_collective():
    def job(rank):
        first, second = (Team(2).start_exchange(lambda: (None, "x" * 5000 * rank)) for _ in range(2))
        assert first() == second() == (None, ["", "x" * 5000])
        third = Team(2).start_exchange(lambda: (None, "x" * 6000 * rank))
        if rank:
            dist.barrier()
        notes = third()[1]
        if not rank:
            dist.barrier()
        return list(map(len, notes))

    assert run_ranks(2, job, timeout=30) == [[0, 6000]] * 2


def test_ranks_in_different_collectives_do_not_misread_each_other():
    def job(rank):
        team = Team(2)
        wait = team.start_vote(1) if rank else team.start_exchange(lambda: (None, 1))
        with pytest.raises(RuntimeError, match="not made the same collectives"):
            wait()

    run_ranks(2, job, timeout=30)


def test_a_rank_learns_whether_it_skips_a_batch_alone():
    def job(rank):
        with brief_watch(alone=False):
            check = SkipCheck(Team(2))
            time.sleep(0.7 * rank)  # long enough to be asked
            outcomes = [check.skips_alone(skips) for skips in (True, False, rank == 0)]
            dist.barrier()
        return outcomes

    assert run_ranks(2, job, timeout=30) == [[False, False, True], [False, False, False]]


@pytest.mark.slow
def test_a_rank_that_gives_up_waiting_frees_the_one_that_comes_late():
    def job(rank):
        Team(2).gather(rank)
        timeouts.of_strategy = timedelta(seconds=30 if rank else 0.2)
        agreement.renew_channel()
        if rank:
            dist.barrier()
        with pytest.raises(RuntimeError, match="by peer" if rank else "timed out"):
            Team(2).gather(rank)
        if not rank:
            dist.barrier()

    run_ranks(2, job, timeout=20)


class OwnShare(IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 12, 2))


@pytest.mark.parametrize("callback", [SkipBadSteps, pytest.param(PartitionAudit, marks=pytest.mark.slow)])
def test_a_vote_that_only_one_rank_gave_does_not_reach_the_next_fit(callback):
    def job(rank):
        Team(2).gather(None)
        if rank:
            Team(2).start_vote(255)  # as when Ctrl-C finds the other rank still in its step
        return fit(DataLoader(OwnShare(), batch_size=2), callbacks=[callback()]).places

    assert run_ranks(2, job, timeout=30) == [[(0, step, step) for step in range(3)]] * 2


@pytest.mark.slow
def test_a_rank_that_destroys_its_process_group_frees_the_others():
    def job(rank):
        Team(2).gather(None)
        if rank:
            still_held.append(dist.group.WORLD)  # as by a DDP model
            return dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="by peer"):
            Team(2).gather(None)

    still_held = []
    run_ranks(2, job, timeout=30)


@pytest.mark.parametrize("where", ["the job's group", "our group", pytest.param("a vote", marks=pytest.mark.slow)])
@pytest.mark.parametrize("waiting", [0, *(pytest.param(rank, marks=pytest.mark.slow) for rank in (1, 2))])
def test_hanging_up_frees_a_rank_though_the_third_has_already_hung_up(where, waiting):
    late, early = (waiting + 1) % 3, (waiting + 2) % 3

    def job(rank):
        team, store = Team(3), dist.distributed_c10d._get_default_store()
        team.gather(None)
        if rank == waiting:
            with pytest.raises(RuntimeError, match="by peer"):
                if where == "a vote":
                    team.start_vote(0)()
                elif where == "our group":
                    team.receive([torch.zeros(1)], late)
                else:
                    dist.recv(torch.zeros(1), late)
            return
        if rank == late:
            store.wait([f"hung up {early}"])
            time.sleep(0.1)  # for gloo to notice
        team.hang_up()
        store.set(f"hung up {rank}", "")

    run_ranks(3, job, timeout=30)


@pytest.mark.slow
def test_a_meeting_that_fails_on_one_peer_frees_the_other():
    def job(rank):
        Team(3).gather(None)
        if rank == 1:
            return Team(3).hang_up()
        with pytest.raises(RuntimeError, match="by peer"):
            Team(3).wait_for_all()

    run_ranks(3, job, timeout=30)
