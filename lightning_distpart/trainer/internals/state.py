"""A Trainer's state, its callbacks, and its strategy and launcher."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_distpart.trainer.namespaces import in_each, namespace_of

CHECKPOINT_BARRIER = "Trainer.save_checkpoint"


def speak_as(namespace: Any) -> None:
    """The two Lightning packages share one logger and one warning category, which the last to be imported takes."""
    own = namespace.utilities.rank_zero
    own.rank_zero_module.log = logging.getLogger(own.__name__)
    own.rank_zero_module.rank_zero_deprecation_category = own.LightningDeprecationWarning


def is_running(trainer: Any) -> bool:
    return isinstance(trainer, in_each("Trainer")) and trainer.state.status == "running"


def trainer_of(model: Any) -> Any:
    return model._trainer


def entry_point(trainer: Trainer) -> str:
    """Return "fit", "validate", "test" or "predict"."""
    return trainer.state.fn.value if trainer.state.fn else "fit"


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def add_callback(trainer: Any, callback: object) -> None:
    """Put it first. The list is a new one, because Lightning may be looping over the old."""
    trainer.callbacks = [callback, *trainer.callbacks]


def remove_callback(trainer: Any, callback: object) -> None:
    trainer.callbacks = [other for other in trainer.callbacks if other is not callback]


def last_saved_step(checkpoint_callback: object) -> int:
    return getattr(checkpoint_callback, "_last_global_step_saved", 0)


def set_last_saved_step(checkpoint_callback: Any, step: int) -> None:
    checkpoint_callback._last_global_step_saved = step


def current_hook(trainer: Trainer) -> str:
    return trainer.lightning_module._current_fx_name or ""


@contextmanager
def inside_hook(trainer: Trainer, name: str) -> Iterator[None]:
    """Have ``self.log`` work as it does in that hook."""
    trainer.lightning_module._current_fx_name = name
    yield
    forget_interrupted_hook(trainer)


def forget_interrupted_hook(trainer: Trainer) -> None:
    trainer.lightning_module._current_fx_name = None


def has_validation_step(trainer: Trainer) -> bool:
    return bool(
        namespace_of(trainer).utilities.model_helpers.is_overridden("validation_step", trainer.lightning_module)
    )


def evaluation_batch(trainer: Trainer) -> int:
    """Return how many batches the validation, test or prediction under way has finished."""
    loop: Any = trainer._active_loop
    return loop.batch_progress.current.completed  # type: ignore[no-any-return]


def data_parallel_rank(trainer: Trainer) -> tuple[int, int]:
    """Return this process's rank among the data-parallel ranks, and their number."""
    place = trainer.distributed_sampler_kwargs
    return (0, 1) if place is None else (place["rank"], place["num_replicas"])


def shards_the_model(trainer: Trainer) -> bool:
    """Whether each forward pass gathers parameters from the other data-parallel ranks."""
    kinds = {kind.__name__ for module in trainer.strategy.model.modules() for kind in type(module).__mro__}  # type: ignore[union-attr]
    return getattr(trainer.strategy, "zero_stage_3", False) or any(
        name == "FSDPModule" or name.endswith("FullyShardedDataParallel") for name in kinds
    )


def replicates_with_ddp(trainer: Trainer) -> bool:
    strategies = namespace_of(trainer).strategies
    return isinstance(trainer.strategy, strategies.DDPStrategy) and not isinstance(
        trainer.strategy, strategies.DeepSpeedStrategy
    )


def is_plain_strategy(trainer: Trainer) -> bool:
    """Whether it is one device or DDP, whose steps this package can take apart."""
    strategy = trainer.strategy
    is_one_device = isinstance(strategy, namespace_of(trainer).strategies.SingleDeviceStrategy)
    steps_by_itself = strategy.root_device.type == "xla" or strategy.handles_gradient_accumulation
    return (is_one_device or replicates_with_ddp(trainer)) and not steps_by_itself


def ddp_of(trainer: Trainer) -> Any:
    """Return the ``DistributedDataParallel`` that the strategy has wrapped the model in, or None."""
    model = trainer.strategy.model
    return model if isinstance(model, DistributedDataParallel) else None


def find_unused_parameters(trainer: Any, cleanup: ExitStack) -> None:
    """Have DDP look for parameters that a step leaves unused, unless the user has made a choice."""
    options = getattr(trainer.strategy, "_ddp_kwargs", {})
    if replicates_with_ddp(trainer) and "find_unused_parameters" not in options and not options.get("static_graph"):
        options["find_unused_parameters"] = True
        cleanup.callback(options.pop, "find_unused_parameters")
        if ddp := ddp_of(trainer):  # it reads the option only when it is made
            ddp._remove_autograd_hooks()
            trainer.strategy.model = ddp.module
            trainer.strategy.configure_ddp()


def end_ddp_window(trainer: Trainer, *, has_gradients: bool) -> None:
    """Leave DDP as an optimiser step would, after a window whose last backward pass was left out on all ranks."""
    ddp = ddp_of(trainer)
    if ddp is None:
        return
    ddp.require_forward_param_sync = True
    if has_gradients and ddp.find_unused_parameters and not ddp.static_graph:
        # Only a reduction makes it forget which parameters the window has used. It would give those gradients of zero
        # in the next window, where they may be unused, and so weight decay and momentum.
        for parameter in ddp.parameters():
            is_dense = parameter.grad is None or not parameter.grad.is_sparse
            if is_dense and parameter.requires_grad and parameter.is_floating_point():
                with torch.enable_grad():
                    nothing = parameter.sum() * 0
                ddp.reducer.prepare_for_backward([nothing])
                nothing.backward()
                return


def lightnings_signal_handlers() -> dict[int, Any]:
    """Return those that the running Trainer has set: for SIGTERM and, under SLURM, for the signal to requeue."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return {number: handler for number, handler in handlers.items() if type(handler).__name__ == "_HandlersCompose"}


def raise_if_terminated(trainer: Trainer) -> None:
    if trainer.received_sigterm:
        # Lightning exits with 0, which would tell another node's torchrun that the job is done.
        code = 128 + signal.SIGTERM if torch.distributed.is_torchelastic_launched() else None
        raise namespace_of(trainer).utilities.exceptions.SIGTERMException(code)


def strategy_timeout(trainer: Trainer) -> timedelta | None:
    return getattr(trainer.strategy, "_timeout", None)


def launches_ranks_anew(trainer: Trainer) -> bool:
    """Whether each call of the Trainer spawns or forks its ranks."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def launched_process(trainer: Trainer, rank: int) -> Any:
    """Return the ``Popen`` of a rank that this process has started with Lightning's own launcher, or None."""
    started = getattr(trainer.strategy.launcher, "procs", [])
    place = rank - trainer.global_rank - 1
    return started[place] if 0 <= place < len(started) and hasattr(started[place], "poll") else None
