"""Getting word from a spawned or forked rank to the process that launched it."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_distpart.trainer.hooks.wrapper import Wrapper
from lightning_distpart.trainer.internals.state import launches_ranks_anew


def call_in_launching_process(trainer: Trainer, function: Callable[..., None], *arguments: object) -> None:
    """Have that process call the function when the run has ended, with the arguments as they are by then."""

    def with_the_call(collect: Callable[[Trainer], Any], trainer: Trainer) -> Any:
        results = collect(trainer)
        return {**results, f"call {len(results)}": _CallWhenUnpickled(function, arguments)}

    # The results are collected after the run, by a process that then ends, so the wrapper is never removed.
    if launches_ranks_anew(trainer):
        Wrapper(trainer.strategy.launcher, "get_extra_results", with_the_call)


class _CallWhenUnpickled:
    """Travels among the results that Lightning's launcher collects."""

    def __init__(self, *call: object) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
