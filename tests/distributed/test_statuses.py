"""Hundreds of ranks, as threads with a connection each to one real store."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch.distributed as dist

from lightning_distpart.distributed.diagnosis import Answers, Counts, Place, Status, diagnose
from lightning_distpart.distributed.watchdog import StatusBoard
from tests.ranks import free_port, run_ranks

SIZE, STUCK, DEAD = 256, 77, 200


def status_of(rank):
    return Status(rank, f"has been at {rank}", Counts(9 if rank == STUCK else 10), Place("here"))


@pytest.mark.slow
def test_all_of_256_ranks_that_ask_at_once_find_the_same_two_missing():
    def job(_):
        port, done = free_port(), threading.Event()
        host = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        ranks = [StatusBoard(dist.TCPStore("127.0.0.1", port), r, SIZE, partial(status_of, r)) for r in range(SIZE)]
        for rank in ranks:
            rank.publish()

        def keep_answering():
            while not done.wait(0.1):
                ranks[STUCK].answer()

        def ask(rank):
            answers = ranks[rank].ask(15)
            return diagnose(status_of(rank), answers, None).text

        with ThreadPoolExecutor(SIZE) as threads:
            threads.submit(keep_answering)
            texts = set(threads.map(ask, set(range(SIZE)) - {STUCK, DEAD}))
            done.set()
        return texts, host.num_keys()

    (((text,), keys),) = run_ranks(1, job)
    assert text.startswith("2 ranks are missing: rank 200 does not answer") and text.endswith("rank 77 has been at 77.")
    assert keys < 3 * SIZE


def test_a_long_list_is_cut_and_begins_with_the_rank_that_is_furthest_behind():
    statuses = {rank: Status(rank, "is late", Counts(3 if rank == 50 else 4)) for rank in range(1, 100)}
    text = diagnose(Status(0, "waits", Counts(5)), Answers(statuses), None).text
    assert text == "99 ranks are missing: rank 50 is late; rank 1 is late; rank 2 is late; rank 3 is late; and 95 more."
