import json
from pathlib import Path

import pytest

from tests.ranks import free_port, run_python
from tests.toys import fit, flat, joined
from tests.trainer.launched_job import Data

JOB = Path(__file__).with_name("launched_job.py")


def assert_matches_one_process(world_size, first_step=0):
    unbroken = fit(Data(global_batch_size=6), max_epochs=3)
    reports = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(world_size)]
    assert joined(report["trained"] for report in reports) == unbroken.trained[first_step:]
    assert flat(joined(report["evaluated"] for report in reports)) == list(range(7)) * (3 - first_step // 8)
    assert reports[0]["weights"] == pytest.approx(unbroken.weights, abs=1e-12)


@pytest.mark.parametrize(
    ("strategy", "devices", "worker_start"),
    [("ddp", 2, "fork"), ("ddp_spawn", 2, "fork"), ("ddp_notebook", 2, "fork"), ("auto", 1, "spawn")],
)
def test_lightnings_launchers(strategy, devices, worker_start):
    status, output = run_python(JOB, f"--strategy={strategy}", f"--devices={devices}", f"--worker-start={worker_start}")
    assert status == 0, output
    assert_matches_one_process(devices)
    # Under spawn and fork, the report has come back to the launching process.
    passes = json.loads(Path("audit.json").read_text())["passes"]
    assert [sum(rank["seen"] for rank in entry["ranks"]) for entry in passes] == [7, 48] * 3


def test_a_killed_torchrun_job_resumes_on_another_device_count():
    def torchrun(devices, *arguments):
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={devices}"]
        return run_python("-m", "torch.distributed.run", *place, JOB, f"--devices={devices}", *arguments)

    status, output = torchrun(2, "--die-at=12")
    assert status != 0 and "SIGKILL" in output and not Path("rank-0.json").exists()
    status, output = torchrun(3, "--resume=last.ckpt")
    assert status == 0, output
    assert_matches_one_process(3, first_step=10)
