"""Hosts on this machine: each has a network, a name and an /etc/hosts of its own, and a bridge joins them.

A sleeping process holds each one's namespaces, so nothing outlives the test or shows outside it.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.ranks import ROOT

NAMES = ["host-a", "host-b", "host-c"]


def wait_for(condition, seconds, describe=str):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.1)
    return value


class Cluster:
    def __init__(self):
        self._processes, self._holders = [], {}

    def build(self):
        self._hold("switch")
        self.shell("switch", "ip link add hub type bridge && ip link set hub up")
        for number, name in enumerate(NAMES, 1):
            holder = self._hold(name)
            Path(f"{name}.hosts").write_text(
                "127.0.0.1 localhost\n" + "".join(f"10.77.0.{n} {one}\n" for n, one in enumerate(NAMES, 1))
            )
            self.shell("switch", f"ip link add {name} type veth peer name eth0 netns {holder}")
            self.shell("switch", f"ip link set {name} master hub up")
            self.shell(name, f"ip addr add 10.77.0.{number}/24 dev eth0 && ip link set eth0 up && ip link set lo up")
            self.shell(name, f"hostname {name} && mount --bind {name}.hosts /etc/hosts")

    def shell(self, host, line):
        subprocess.run([*self._inside(host), "sh", "-c", line], check=True, timeout=30)

    def start(self, host, line, **variables):
        """Killing the process that this returns kills all that the command has started. It writes to HOST.log."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("GLOO_", "MASTER_"))}
        environment |= {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        with open(f"{host}.log", "a") as log:
            command = [*self._inside(host), "unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", line]
            process = subprocess.Popen(command, env=environment | variables, stdout=log, stderr=subprocess.STDOUT)
        self._processes.append(process)
        return process

    def cut(self, host):
        self.shell("switch", f"ip link set {host} nomaster")

    def logs(self):
        return "\n".join(f"== {path}\n{path.read_text()[-5000:]}" for path in sorted(Path().glob("*.log")))

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _hold(self, name):
        command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo ready; exec sleep 1200"]
        self._processes.append(holder := subprocess.Popen(command, stdout=subprocess.PIPE))
        with holder.stdout:
            if not holder.stdout.readline():
                raise PermissionError("unshare is not allowed")
        self._holders[name] = holder.pid
        return holder.pid

    def _inside(self, host):
        return ["nsenter", f"--target={self._holders[host]}", "--net", "--uts", "--mount", f"--wd={Path.cwd()}"]
