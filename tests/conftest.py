import logging
import os
from collections import Counter
from importlib.metadata import version

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts CUDA, and then no rank could be forked
os.environ["MPLBACKEND"] = "agg"
# Ask no name server. Torch looks up each store connection's address, and a lost answer outlasts the tests' timeouts.
os.environ["RES_OPTIONS"] = "attempts:0"
if os.path.exists("/sys/class/net/lo"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import hypothesis
import lightning  # noqa: F401 (imported once here, so that forked ranks start at once)
import pytest
import pytorch_lightning  # noqa: F401
import torch
import torch._dynamo  # the first optimiser would import it in every rank
from lightning_utilities.core.inheritance import get_all_subclasses
from packaging.version import Version
from torch.utils.data import BatchSampler, DataLoader

from tests.ranks import free_port

torch.set_num_threads(1)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see this machine's GPUs, as make test-gpu does")


def pytest_configure(config):
    # Training here starts the driver of any visible GPU, even on the CPU, and forked ranks cannot use it after that.
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Lightning writes into the current folder and the environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)  # a run that is given no seed takes torch's
    before = dict(os.environ)
    os.environ["MASTER_PORT"] = str(free_port())  # for Lightning's own launchers
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _unpatched_loaders():
    """Lightning patches these classes while a loader hook runs, and leaves them patched if the hook raises."""
    classes = {DataLoader, BatchSampler} | get_all_subclasses(DataLoader) | get_all_subclasses(BatchSampler)
    before = {cls: dict(vars(cls)) for cls in classes}
    yield
    for cls, attributes in before.items():
        for method in ("__init__", "__setattr__", "__delattr__"):
            for name in (method, f"__old{method}"):
                if name in attributes:
                    setattr(cls, name, attributes[name])
                elif name in vars(cls):
                    delattr(cls, name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave all but every n-th case of a sweep to the slow tests, and skip what a library is too old for."""
    seen = Counter()
    for item in items:
        for needs in item.iter_markers("needs"):
            if any(Version(version(name)) < Version(least) for name, least in needs.kwargs.items()):
                item.add_marker(pytest.mark.skip(reason=f"it needs {needs.kwargs}"))
        if (sweep := item.get_closest_marker("sweep")) and not item.get_closest_marker("slow"):
            if seen[item.function] % sweep.kwargs["every"]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1
