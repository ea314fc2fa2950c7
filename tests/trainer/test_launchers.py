import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.ranks import ROOT, free_port, run_python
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
    [("ddp", 2, "fork"), ("ddp_partitioned_spawn", 2, "fork"), ("ddp_notebook", 2, "fork"), ("auto", 1, "spawn")],
)
@pytest.mark.slow
def test_lightnings_launchers(strategy, devices, worker_start):
    status, output = run_python(JOB, f"--strategy={strategy}", f"--devices={devices}", f"--worker-start={worker_start}")
    assert status == 0, output
    assert_matches_one_process(devices)
    # Under spawn and fork, the report has come back to the launching process.
    passes = json.loads(Path("audit.json").read_text())["passes"]
    assert [sum(rank["seen"] for rank in entry["ranks"]) for entry in passes] == [7, 48] * 3


@pytest.mark.slow
def test_a_killed_torchrun_job_resumes_on_another_device_count():
    def torchrun(devices, *arguments):
        place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={devices}"]
        return run_python("-m", "torch.distributed.run", *place, JOB, f"--devices={devices}", *arguments)

    status, output = torchrun(2, "--die-at=12")
    assert status != 0 and "SIGKILL" in output and not Path("rank-0.json").exists()
    status, output = torchrun(3, "--resume=last.ckpt")
    assert status == 0, output
    assert_matches_one_process(3, first_step=10)


@pytest.mark.slow
def test_two_torchrun_agents_as_two_nodes():
    port = free_port()

    def agent(node):
        place = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return run_python("-m", "torch.distributed.run", *place, JOB, "--devices=1", "--nodes=2")

    with ThreadPoolExecutor(2) as threads:
        for status, output in threads.map(agent, range(2)):
            assert status == 0, output
    assert_matches_one_process(2)


NOTEBOOK = [
    """
import multiprocessing, torch
from torch.utils.data import DataLoader, DistributedSampler
from lightning_distpart import PartitionAudit
from tests.toys import Noisy, Recorder, make_trainer

def started_cuda():
    assert multiprocessing.parent_process(), "CUDA was started before the fork"

torch.cuda._lazy_init = started_cuda
audit, model = PartitionAudit(), Recorder()
trainer = make_trainer(devices=2, strategy="ddp_partitioned_notebook", callbacks=[audit])
trainer.fit(model, DataLoader(Noisy(24), batch_size=4, shuffle=True, num_workers=2))
assert model.weights != Recorder().weights
audit.report
""",
    """
trainer = make_trainer(devices=2, strategy="ddp_notebook", callbacks=[audit], use_distributed_sampler=False)
trainer.fit(Recorder(), DataLoader(Noisy(24), batch_size=4))
""",
]


@pytest.mark.slow
def test_the_audits_report_and_errors_reach_a_real_notebook(monkeypatch, tmp_path):
    nbclient, cells = pytest.importorskip("nbclient"), pytest.importorskip("nbformat").v4
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = cells.new_notebook(cells=[cells.new_code_cell(code) for code in NOTEBOOK])
    nbclient.NotebookClient(notebook, timeout=120, allow_errors=True).execute()
    report, failure = (cell.outputs[-1] for cell in notebook.cells)
    assert "<td>train</td><td>1</td><td>3</td><td>12</td>" in report["data"]["text/html"], report
    assert "ShardOverlapError: Ranks 0 and 1 drew the same samples" in failure["evalue"]
