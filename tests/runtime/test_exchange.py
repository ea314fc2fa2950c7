"""The small collectives of each step: over sockets on one host, and otherwise over gloo, in two ways."""

import os
import signal
import socket
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_distpart import PartitionAudit, PartitionedDataModule, SkipBadSteps, Stream
from lightning_distpart.runtime import agreement, timeouts
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.channels import gloo, local
from tests.ranks import run_ranks
from tests.streams import numbered_shards
from tests.toys import fit


def move_to_another_host():
    """There, the other ranks' sockets do not exist."""
    connect = socket.socket.connect
    socket.socket.connect = lambda self, to: connect(self, f"{to}-elsewhere" if isinstance(to, str) else to)


@pytest.fixture(params=["one host", "two hosts", "a rank without sockets", "many ranks"])
def on_three_ranks(request, monkeypatch):
    if request.param == "many ranks":
        monkeypatch.setattr(local, "_MOST_RANKS", 2)
        monkeypatch.setattr(gloo, "_MOST_RANKS_THROUGH_FIRST", 2)

    def run(job):
        def placed(rank):
            if (request.param, rank) == ("two hosts", 2):
                move_to_another_host()
            if (request.param, rank) == ("a rank without sockets", 1):
                del socket.AF_UNIX
            result = job(rank)
            assert isinstance(Team(3)._channel(), local.LocalChannel) == (request.param == "one host")
            return result

        return run_ranks(3, placed)

    return run


def test_notes_of_any_size_and_errors_reach_every_rank(on_three_ranks):
    sizes = [(96, 500), (96, 10**6), (10**6, 10**5), (40_000, 15_000)]

    def job(rank):
        team = Team(3)
        small = [team.exchange(lambda step=step: (None, (rank, step)))[1] for step in range(20)]
        with pytest.raises(ZeroDivisionError):
            team.exchange(lambda: (None, 1 / (rank - 1)))
        large = [team.exchange(lambda n=size: (None, "x" * n * rank), room=room)[1] for room, size in sizes]
        return small, [list(map(len, notes)) for notes in large]

    expected = [[(0, step), (1, step), (2, step)] for step in range(20)], [[0, size, 2 * size] for _, size in sizes]
    assert on_three_ranks(job) == [expected] * 3


def test_votes_that_are_under_way_keep_apart_from_later_collectives_and_outlast_a_late_rank(on_three_ranks):
    def job(rank):
        team, results = Team(3), []
        team.renew_votes()
        for late in range(3):
            time.sleep(0.1 * (rank == late))
            team.start_vote(128)  # nobody waits for it
            wait = team.start_vote(1 << (rank + late))
            later = team.start_vote(255 if rank == late else 0)()
            highest = team.combine(np.array([rank, -rank], np.int32), dist.ReduceOp.MAX).tolist()
            results.append((later, highest, team.gather(rank), wait(), wait()))
        return results

    assert on_three_ranks(job) == [[(255, [2, 0], [0, 1, 2], flags, flags) for flags in (7, 14, 28)]] * 3


def test_an_audited_fit_on_streams_takes_each_sample_once(on_three_ranks):
    def job(rank):
        sources = Stream(range(24)), numbered_shards([8, 8, 8])
        runs = [fit(PartitionedDataModule(one, batch_size=2), callbacks=[PartitionAudit()]) for one in sources]
        return [np.ravel(run.trained).tolist() for run in runs]

    for of_ranks in zip(*on_three_ranks(job), strict=True):
        assert np.shape(of_ranks) == (3, 8) and len(np.unique(of_ranks)) == 24


def test_a_rank_that_gives_up_waiting_frees_the_one_that_comes_late():
    def job(rank):
        Team(2).gather(rank)
        timeouts.of_strategy = timedelta(seconds=30 if rank else 0.2)
        agreement.follow_timeouts()
        if rank:
            dist.barrier()
            Team(2).gather(rank)  # rank 0 has sent its part of this one
        with pytest.raises(RuntimeError) as raised:
            Team(2).gather(rank)
        if not rank:
            dist.barrier()
        return str(raised.value).partition("\n")[0]

    faults = "Timed out waiting 0.2 s for rank 1.", "Connection closed by peer: rank 0 has ended or given up."
    assert run_ranks(2, job) == list(faults)


def test_a_wait_that_was_interrupted_does_not_shift_later_messages():
    def job(rank):
        team = Team(2)
        team.gather(None)
        if rank:
            dist.barrier()
            team.gather("first")
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                team.gather("first")
            dist.barrier()
        return team.gather(f"second of {rank}")

    assert run_ranks(2, job) == [["second of 0", "second of 1"]] * 2


def test_a_forked_worker_does_not_keep_a_dead_ranks_sockets_open():
    def job(rank):
        Team(2).gather(None)
        if rank:
            if os.fork() == 0:
                time.sleep(60)  # it ends with the rank's process group
                os._exit(0)
            return Team(2)._channel()._notes.close()  # as the end of the process does
        with pytest.raises(RuntimeError, match="rank 1 has ended"):
            Team(2).gather(None)

    run_ranks(2, job, timeout=30)


class OwnShare(IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 12, 2))


@pytest.mark.parametrize("callback", [SkipBadSteps, PartitionAudit])
def test_a_vote_that_only_one_rank_gave_does_not_reach_the_next_fit(callback):
    def job(rank):
        Team(2).renew_votes()
        if rank:
            Team(2).start_vote(255)  # as when Ctrl-C finds the other rank still in its step
        return fit(DataLoader(OwnShare(), batch_size=2), callbacks=[callback()]).places

    assert run_ranks(2, job, timeout=30) == [[(0, step, step) for step in range(3)]] * 2


def test_a_rank_that_destroys_its_process_group_frees_the_others():
    def job(rank):
        Team(2).gather(None)
        if rank:
            still_held.append(dist.group.WORLD)  # as by a DDP model
            return dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="rank 1 has ended"):
            Team(2).gather(None)

    still_held = []
    run_ranks(2, job, timeout=30)


@pytest.mark.parametrize("where", ["the job's group", "our group", "a vote"])
@pytest.mark.parametrize("waiting", range(3))
def test_hanging_up_frees_a_rank_though_the_third_has_already_hung_up(where, waiting):
    late, early = (waiting + 1) % 3, (waiting + 2) % 3

    def job(rank):
        team, store = Team(3), dist.distributed_c10d._get_default_store()
        team.renew_votes()
        if rank == waiting:
            with pytest.raises(RuntimeError, match="by peer"):
                if where == "a vote":
                    team.start_vote(0)()
                else:
                    dist.recv(torch.zeros(1), late, team.gloo_group() if where == "our group" else None)
            return
        if rank == late:
            store.wait([f"hung up {early}"])
            time.sleep(0.1)  # for gloo to notice
        team.hang_up()
        store.set(f"hung up {rank}", "")

    run_ranks(3, job, timeout=30)


def test_a_meeting_that_fails_on_one_peer_frees_the_other():
    def job(rank):
        Team(3).gather(None)
        if rank == 1:
            return Team(3).hang_up()
        with pytest.raises(RuntimeError, match="by peer"):
            Team(3).wait_for_all()

    run_ranks(3, job, timeout=30)
