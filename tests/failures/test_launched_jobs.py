"""A whole job with a stuck rank ends, under Lightning's own launchers."""

import re
from pathlib import Path

import pytest

from tests.ranks import run_python

LAUNCHED = """
import sys
from datetime import timedelta
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from lightning_distpart import PartitionedDataModule, Uniform
from tests.failures.faults import Planted, sleep_for_ever
from tests.toys import fit

if __name__ == "__main__":
    dataset = Planted(40, 10, sleep_for_ever)
    data = PartitionedDataModule(Uniform(dataset, shuffle=False), batch_size=2)
    seconds = 50 if sys.argv[1] == "popen" else 10  # a new interpreter must import torch within the timeout
    fit(data, devices=2, strategy=DDPStrategy(timeout=timedelta(seconds=seconds), start_method=sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["popen", "fork"])
def test_lightnings_launchers_end_with_the_stuck_rank_named(start_method):
    Path("job.py").write_text(LAUNCHED)
    code, output = run_python("job.py", start_method)  # it reads until the stuck rank has closed its output too
    assert code and re.search(
        r"(\n|\[rank0\]: )A rank is missing: rank 1 has been reading dataset index 10 ", output
    ), output


ENDS_LATE = """
import time
from lightning.pytorch import Callback
from lightning_distpart import PartitionedDataModule
from tests.toys import Noisy, fit

class Late(Callback):
    def on_fit_end(self, trainer, model):
        time.sleep(0.7 * trainer.global_rank)

fit(PartitionedDataModule(Noisy(8), batch_size=2), devices=2, strategy="ddp_fork", callbacks=[Late()])
"""


@pytest.mark.slow
def test_a_rank_that_ends_a_little_after_rank_0_prints_no_stack_trace():
    Path("job.py").write_text(ENDS_LATE)
    code, output = run_python("job.py")
    assert code == 0 and "TCPStore" not in output, output
