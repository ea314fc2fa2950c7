"""The script and the command of the manual's page on clusters, with real torchrun agents on three hosts."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.cluster.hosts import NAMES, Cluster, wait_for
from tests.ranks import ROOT, run_python

PAGE = (ROOT / "docs" / "clusters.md").read_text()
SCRIPT = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
COMMAND = re.search(r"```bash\n(.*?)```", PAGE, re.DOTALL)[1]
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def cluster():
    cluster = Cluster()
    try:
        try:
            cluster.build()
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"it needs Linux, iproute2 and the right to make namespaces ({error})")
        yield cluster
    finally:
        cluster.close()


def steps_on(hosts):
    lines = Path("steps").read_text().splitlines() if Path("steps").exists() else []
    return [int(step) for size, step in map(str.split, lines) if int(size) == hosts]


def test_a_job_loses_a_host_gets_it_back_and_ends_with_the_bytes_of_one_process(cluster, monkeypatch):
    Path("train.py").write_text("import tests.cluster.pace\n" + SCRIPT)
    agents = [cluster.start(name, COMMAND) for name in NAMES]
    wait_for(lambda: 14 in steps_on(3), 200, cluster.logs)
    agents.pop().kill()
    wait_for(lambda: 24 in steps_on(2), 200, cluster.logs)
    first_part = len(steps_on(3))
    agents.append(cluster.start("host-c", COMMAND))
    wait_for(lambda: len(steps_on(3)) > first_part, 200, cluster.logs)
    Path("hurry").touch()
    wait_for(lambda: None not in [agent.poll() for agent in agents], 200, cluster.logs)
    assert [agent.returncode for agent in agents] == [0, 0, 0], cluster.logs()
    assert steps_on(2)[0] == 11 and steps_on(3)[first_part] > 20 and steps_on(3)[-1] == 300
    logs = "".join(Path(f"{name}.log").read_text() for name in NAMES)
    assert "Gloo cannot connect" not in logs

    Path("alone").mkdir()
    monkeypatch.chdir("alone")
    Path("train.py").write_text(SCRIPT)
    code, output = run_python("train.py")
    assert code == 0 and re.findall(r"weights \w{16}", logs) == re.findall(r"weights \w{16}", output) * 3


def test_a_restart_that_only_one_agent_counts_trains(cluster):
    """Without the command's variable, both attempts use one store."""
    Path("train.py").write_text("import tests.cluster.pace\n" + SCRIPT)
    Path("die").touch()
    Path("hurry").touch()
    agents = [cluster.start(name, COMMAND.partition(" ")[2].replace("2:3", "2")) for name in NAMES[:2]]
    assert [agent.wait(300) for agent in agents] == [0, 0], cluster.logs()
    assert steps_on(2)[13:16] == [14, 11, 12] and steps_on(2)[-1] == 300
    assert len({Path(f"restarts-{rank}").read_text() for rank in range(2)}) == 2


def fixed_hosts(count):
    return f"torchrun --nnodes {count} --master-addr host-a --master-port 29400 --node-rank $NODE train.py"


def test_a_host_whose_link_is_cut_is_named_within_the_timeout(cluster):
    Path("train.py").write_text("import tests.cluster.pace\n" + SCRIPT.replace("minutes=5", "seconds=25"))
    agents = [cluster.start(name, fixed_hosts(3), NODE=str(node)) for node, name in enumerate(NAMES)]
    wait_for(lambda: 14 in steps_on(3), 200, cluster.logs)
    cluster.cut("host-c")
    cut_at = time.monotonic()
    for name in NAMES[:2]:
        error = r"RuntimeError.*\n.*rank 2 does not answer, so its process on host-c"
        wait_for(lambda: re.search(error, Path(f"{name}.log").read_text()), 100, cluster.logs)  # noqa: B023
    assert time.monotonic() - cut_at < 45  # a second timeout would make it 50
    assert all(agent.wait(100) for agent in agents[:2])


LOOPBACK = """
import time
import torch.distributed as dist
from lightning_distpart.distributed.agreement import Team
import os
os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # the job's own group finds its way, as NCCL does
dist.init_process_group("gloo")
del os.environ["GLOO_SOCKET_IFNAME"]
began = time.monotonic()
print("gathered", Team(2).gather(dist.get_rank()), "in", round(time.monotonic() - began))
"""


def test_a_host_name_that_means_its_own_loopback_costs_about_15_seconds(cluster):
    Path("train.py").write_text(LOOPBACK)
    for name in NAMES[:2]:
        Path(f"{name}.hosts").write_text(f"127.0.1.1 {name}\n")
    line = fixed_hosts(2).replace("host-a", "10.77.0.1")
    agents = [cluster.start(name, line, NODE=str(node)) for node, name in enumerate(NAMES[:2])]
    assert [agent.wait(200) for agent in agents] == [0, 0], cluster.logs()
    seconds = re.findall(r"gathered \[0, 1\] in (\d+)", cluster.logs())
    assert "Gloo cannot connect" in cluster.logs() and len(seconds) == 2 and max(map(int, seconds)) < 30
