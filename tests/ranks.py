"""Real ranks over gloo on loopback, forked from the test process."""

import contextlib
import multiprocessing
import os
import pickle
import secrets
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lightning_distpart.distributed import agreement
from lightning_distpart.distributed.channels import gloo

ROOT = Path(__file__).parent.parent


def free_port():
    """Choose below the ports that the system hands out, or another test's gloo could take it before it is bound."""
    while True:
        port = 10000 + secrets.randbelow(22000)  # tests seed the other generators
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def run_ranks(world_size, job, timeout=120, backend="gloo"):
    """Return what ``job(rank)`` returned on each rank."""
    outcomes = _launch(world_size, job, timeout, backend)
    failures = [trace for _, trace in outcomes if trace]
    assert not failures, "\n".join(failures)
    return [value for value, _ in outcomes]


def uses_gloo():
    """Whether the ranks' own channel is gloo's, and not the store."""
    return isinstance(agreement._channel(), gloo.GlooChannel)


def errors_on_ranks(world_size, job, timeout=120):
    """Return the exception that ``job(rank)`` raised on each rank."""
    outcomes = _launch(world_size, job, timeout)
    assert all(trace for _, trace in outcomes), f"not every rank raised: {outcomes}"
    return [error for error, _ in outcomes]


def run_python(*arguments, timeout=200):
    """Run a real interpreter, for Lightning's own launchers and torchrun."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1"}
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        _kill_group(process.pid)
    return process.returncode, output


def _launch(world_size, job, timeout, backend="gloo"):
    context, port = multiprocessing.get_context("fork"), free_port()
    processes, pipes = [], []
    for rank in range(world_size):
        receiver, sender = context.Pipe(duplex=False)
        processes.append(context.Process(target=_rank_main, args=(rank, world_size, port, job, sender, backend)))
        processes[-1].start()
        sender.close()
        pipes.append(receiver)
    deadline, outcomes = time.monotonic() + timeout, []
    try:
        for rank, pipe in enumerate(pipes):
            assert pipe.poll(max(deadline - time.monotonic(), 0)), f"rank {rank} hangs; before it: {outcomes}"
            outcomes.append(pickle.loads(pipe.recv_bytes()))
        return outcomes
    finally:
        for process in processes:
            _kill_group(process.pid)
            process.join()


def _rank_main(rank, world_size, port, job, sender, backend):
    os.setsid()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0")
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        if world_size > 1 or backend == "nccl":
            dist.init_process_group(backend, rank=rank, world_size=world_size)
        outcome = job(rank), None
    except pytest.fail.Exception as error:  # which cannot be pickled
        outcome = AssertionError(str(error)), f"rank {rank}: {traceback.format_exc()}"
    except BaseException as error:
        outcome = error, f"rank {rank}: {traceback.format_exc()}"
    sender.send_bytes(pickle.dumps(outcome))
    # Staying alive keeps the connections open, so a peer that waits for this rank shows as the hang it is.
    time.sleep(600)


def _kill_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
