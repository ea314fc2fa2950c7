"""`assert_same_run`: training a user's own model on several device counts, and comparing every step."""

import logging
import multiprocessing
import os
import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.multiprocessing.spawn import start_processes

from lightning_distpart.arguments import function, whole_number
from lightning_distpart.data.fingerprint import fingerprint
from lightning_distpart.distributed.ranks import in_process_group
from lightning_distpart.trainer.hooks.run import Run
from lightning_distpart.trainer.namespaces import NAMESPACES, InternalCallback
from lightning_distpart.trainer.samples import sample_ids

_TIMEOUT = timedelta(minutes=2)  # a direct collective hangs if the ranks do not share the virtual devices equally
_HINTS = {
    "the samples": "Give global_batch_size or virtual_devices, so that the steps do not depend on the devices.",
    "the batches": "Without virtual_devices, a step is cut into one batch for each real device. With them, look for "
    "draws that are not seeded, or a hook that uses the rank or a counter.",
    "the gradient": "Look for a direct torch.distributed call, or for state outside the buffers, such as a counter in "
    "Python, or for a log line that says that the gradients are not added in a fixed order.",
    "the buffer": "Look for a hook that updates it from the rank's own batch.",
    "the weight": "The gradients were equal, so look at the optimiser, its schedule, and hooks that change weights.",
    "the logged value": "Work it out from a step's batch alone. Random draws in validation depend on the devices.",
}


Step = defaultdict[str, Any]
"""What has been seen of an optimiser step, by the kinds in `_HINTS`. The samples and the batches are counts of digests,
and the others are values by name."""


class _Recorder(InternalCallback):
    """It is the last callback, so that it sees what the others have done to a batch."""

    def __init__(self) -> None:
        self.steps: list[Step] = [defaultdict(Counter)]

    def on_train_start(self, trainer: Any, model: Any) -> None:
        Run.of(trainer).wrap(model, "on_train_batch_end", self._after_batch)
        self._trainer = trainer
        self._global_step = trainer.global_step

    def on_train_batch_start(self, _: object, __: object, batch: Any, *___: Any) -> None:
        self.steps[-1]["the batches"][fingerprint(batch)] += 1

    def on_before_optimizer_step(self, _: object, model: Any, *__: Any) -> None:
        self.steps[-1]["the gradient"] = {name: fingerprint(one.grad) for name, one in model.named_parameters()}

    def _after_batch(self, hook: Callable[..., None], *args: Any) -> None:
        """The model's hook follows those of all callbacks."""
        hook(*args)
        trainer = self._trainer
        model = trainer.lightning_module
        step = self.steps[-1]
        with suppress(RuntimeError):  # those of a plain DataLoader are not known, and its batches tell
            step["the samples"].update(map(fingerprint, _flat(sample_ids(trainer))))
        if trainer.global_step == self._global_step:
            return
        self._global_step = trainer.global_step
        saved = model.state_dict()
        step["the buffer"] = {name: fingerprint(one) for name, one in model.named_buffers() if name in saved}
        step["the weight"] = {name: fingerprint(one) for name, one in model.named_parameters()}
        step["the logged value"] = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.steps.append(defaultdict(Counter))


def assert_same_run(
    make_model: Callable[[], Any],
    make_data: Callable[[], Any],
    *,
    devices: Sequence[int] = (1, 2),
    steps: int = 20,
    **trainer_options: Any,
) -> None:
    """Assert that a model trains to the same bits on each of several device counts.

    It finds what the package cannot see, such as a direct collective or a counter in Python. Each count is trained in
    new CPU processes with one thread, after ``seed_everything(0)``. Your own process trains nothing. They are
    forked, which torch refuses on a machine with a GPU once this process has made a backward pass.

    Args:
        make_model: A function that returns a new LightningModule.
        make_data: A function that returns a DataModule, or a training loader. Where processes cannot be forked, as on
            Windows, both functions must be importable.
        devices: The device counts, two or more. Each is compared with the first.
        steps: How many optimiser steps to take.
        **trainer_options: More arguments for the Trainer, such as ``precision`` or ``strategy``. By default there is no
            logger or checkpoint.

    Raises:
        AssertionError: If two runs differ. It names the first step, and the first thing in it that differs: the
            samples, the batches, a gradient, a buffer, a weight or a logged value. Only that may differ by rounding.
        ValueError: If ``devices`` has fewer than two counts, the run takes no optimiser step, or this process is in a
            process group.

    Examples:
        >>> import torch
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from lightning_distpart import PartitionedDataModule
        >>> from lightning_distpart.testing import assert_same_run
        >>> def make_data():
        ...     return PartitionedDataModule(torch.randn(64, 32), batch_size=4, virtual_devices=2)
        >>> assert_same_run(BoringModel, make_data, steps=3)
    """
    function("make_model", make_model)
    function("make_data", make_data)
    if not isinstance(devices, Sequence) or len(devices) < 2:
        raise ValueError(f"devices must be two or more device counts, such as (1, 2), not {devices!r}.")
    if in_process_group():
        raise ValueError(
            "assert_same_run starts ranks of its own, which it cannot do inside a process group. Call it in a process "
            "that has run no distributed fit, or after torch.distributed.destroy_process_group()."
        )
    first, *others = (whole_number("devices", count, minimum=1) for count in devices)
    options = {"max_steps": whole_number("steps", steps, minimum=1), **trainer_options}
    expected = _run(first, make_model, make_data, options)
    if not expected:
        raise ValueError("The run took no optimiser step, so there is nothing to compare. Check the Trainer's limits.")
    for count in others:
        found = _run(count, make_model, make_data, options)
        runs = f"devices={first} and devices={count}"
        for step, (one, other) in enumerate(zip(expected, found, strict=False)):
            for kind, hint in _HINTS.items():
                for name in {**one[kind], **other[kind]}:
                    if not _are_alike(one[kind].get(name), other[kind].get(name)):
                        what = f"{kind} {name!r}" if isinstance(name, str) else kind
                        raise AssertionError(f"{runs} first differ in step {step}, in {what}. {hint}")
        if len(found) != len(expected):
            raise AssertionError(f"{runs} take {len(expected)} and {len(found)} optimiser steps.")


def _are_alike(one: object, other: object) -> bool | np.bool_:
    """Evaluation and torchmetrics add up on the real devices, so logged values may round differently."""
    if isinstance(one, float) and isinstance(other, float):
        return np.isclose(one, other, 1e-5, 1e-7, equal_nan=True)
    return one == other


def _run(devices: int, *arguments: Any) -> list[Step]:
    """Train on new processes. Return each step's samples and batches on all ranks, and rank 0's model."""
    port = LightningEnvironment().main_port
    method = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_train, (devices, port, folder, *arguments), devices, start_method=method)  # type: ignore[no-untyped-call]
        of_ranks = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(devices)]
    steps: list[Step] = of_ranks[0]
    for step, *of_others in zip(*of_ranks, strict=True):
        for other in of_others:
            step["the samples"] += other["the samples"]
            step["the batches"] += other["the batches"]
    return steps


def _train(rank: int, devices: int, port: int, folder: str, make_model: Any, make_data: Any, given: Any) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # or Lightning would choose by the number of ranks
    for namespace in NAMESPACES:
        logging.getLogger(namespace.__name__).setLevel(logging.ERROR)
    NAMESPACES[0].seed_everything(0, verbose=False)
    model = make_model()
    lightning = next((one for one in NAMESPACES if isinstance(model, one.LightningModule)), None)
    if lightning is None:
        raise TypeError(f"make_model must return a LightningModule, not a {type(model).__name__}.")
    recorder = _Recorder()
    callbacks = given.get("callbacks") or []
    options = {
        "strategy": lightning.strategies.DDPStrategy(timeout=_TIMEOUT),
        "default_root_dir": folder,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        **given,
        "callbacks": [*(callbacks if isinstance(callbacks, list) else [callbacks]), recorder],
    }
    lightning.Trainer(**options | {"accelerator": "cpu", "devices": devices}).fit(model, make_data())
    Path(folder, str(rank)).write_bytes(pickle.dumps(recorder.steps[:-1]))


def _flat(ids: Any) -> Iterator[Any]:
    """Several loaders give a list or a dict of lists, and a packed row is a list too."""
    if isinstance(ids, list | dict):
        for inner in ids.values() if isinstance(ids, dict) else ids:
            yield from _flat(inner)
    else:
        yield ids
