"""Checking that a transformers model keeps the documents of a packed row apart.

Whether it does depends on its family, on its cache and on any mask, so it is observed. The model's backbone is run
twice with the arguments of a real call, once with each row's first document changed. The others' outputs must not move.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_distpart.core.source import facts_of
from lightning_distpart.data.foreign import is_from
from lightning_distpart.seeding.generators import generators_preserved
from lightning_distpart.trainer.buffers import Buffers, copies
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.state import shards_the_model
from lightning_distpart.trainer.loaders import stage_loaders

# Outputs may move a little all the same, as when a mixture of experts regroups the tokens.
_ROUNDING = 1e-3
_ROUNDING_IN_16_BITS = 0.05
_OTHERWISE = "If they may, pass isolate=False to Packed."


class IsolationCheck(Feature):
    """Each way of calling a model is checked once, and a stage is watched until one of its batches has shown that."""

    order = Order.METRICS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._hooks = run.cleanup.enter_context(ExitStack())
        self._backbones: list[Module] | None = None
        self._checked_calls: set[object] = set()
        self._checked_stages: set[object] = set()
        self._positions: Tensor | None = None
        """Those of the batch in hand."""

    def on_train_batch_start(self, trainer: Any, model: Module, batch: Any, _: int, place: int | None = None) -> None:
        if self._backbones is None:
            self._backbones = _backbones_in(model)
        if not self._backbones:
            return
        self._hooks.close()
        task = batch.get("task") if isinstance(batch, Mapping) else None
        self._stage = self.stage, place, task if isinstance(task, str | int) else None
        loaders = stage_loaders(trainer)
        if self._stage in self._checked_stages or not any(
            _is_isolated(loader, task) for loader in (loaders if place is None else [loaders[place]])
        ):
            return
        self._positions = _positions_in(batch)
        for backbone in self._backbones:
            self._hooks.callback(backbone.register_forward_pre_hook(_before_forward, with_kwargs=True).remove)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_train_batch_end(self, *_: Any) -> None:
        self._hooks.close()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end

    def check(self, backbone: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = dict(zip(inspect.signature(backbone.forward).parameters, args, strict=False)) | kwargs
        name = "inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"
        tokens = kwargs.get(name)
        if not isinstance(tokens, Tensor) or kwargs.get("past_key_values") is not None:
            return
        # With gradient checkpointing, training has no cache.
        recomputes = backbone.training and getattr(backbone, "is_gradient_checkpointing", False)
        call = backbone, recomputes, *((key, _kind_of(value)) for key, value in kwargs.items())
        if call not in self._checked_calls:
            documents = self._documents(backbone, tokens, kwargs.get("position_ids"))
            # All ranks must make a sharded model's forward passes, whatever their rows hold.
            if documents is None or not ((documents > 1).any() or shards_the_model(self.trainer)):
                return
            if self._leaks(partial(_outputs, backbone, kwargs, name), tokens, documents):
                message = (
                    f"The documents in a packed row see each other in {type(backbone).__name__}: a change in one has "
                    f"changed the outputs for the next. {_remedy(backbone, kwargs)} {_OTHERWISE}"
                )
                self.refuse_for_all(ValueError(message))
            self._checked_calls.add(call)
        self._checked_stages.add(self._stage)

    def _leaks(self, outputs_for: Callable[[Tensor], Tensor], tokens: Tensor, documents: Tensor) -> bool:
        before = outputs_for(tokens)
        first = documents == 1
        later = documents > 1
        change = _largest_change(before, outputs_for(_changed(tokens, first)), later)
        is_coarse = before.element_size() < 4 or torch.is_autocast_enabled(before.device.type)
        if not (is_coarse and _ROUNDING < change < _ROUNDING_IN_16_BITS):
            return change > _ROUNDING
        if shards_the_model(self.trainer):  # the other ranks would not make a third pass
            return False
        # It may be rounding. That would move the first documents as much when the later ones change.
        return change > 3 * _largest_change(before, outputs_for(_changed(tokens, later)), first)

    def _documents(self, backbone: Module, tokens: Tensor, given: Any) -> Tensor | None:
        """Return each token's document, from 1 in each row and 0 for padding. None means other tokens."""
        positions = given if self._positions is None else self._positions
        if not isinstance(positions, Tensor):
            raise ValueError(
                f"{type(backbone).__name__} is given packed rows, but the batch has no position_ids to tell their "
                f"documents apart. Keep that field in collate_fn, or leave collate_fn out. {_OTHERWISE}"
            )
        shape = tokens.shape[:2]
        if positions.numel() == shape.numel():
            positions = positions.reshape(shape)
        elif positions.shape == (shape[0], shape[1] + 1):  # the step has shifted the labels itself
            positions = positions[:, :-1]
        else:
            return None
        return ((positions == 0).cumsum(1) * (positions >= 0)).to(tokens.device)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(backbone: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A plain function, so that a model can be copied with its hooks."""
    if (run := Run.current()) and (check := run.find(IsolationCheck)):
        check.check(backbone, args, kwargs)


def _backbones_in(model: Module) -> list[Module]:
    """Return the innermost models. Their outputs have a row for each token, and adapters such as LoRA call them."""
    models = [module for module in model.modules() if is_from(module, "transformers", "PreTrainedModel")]
    return [one for one in models if not any(other is not one and other in models for other in one.modules())]


def _is_isolated(loader: object, task: object) -> bool:
    facts = facts_of(loader)
    if facts is None or not facts.tasks:
        return facts is not None and facts.isolates
    names = task if isinstance(task, list) else [task]
    return all(source._facts().isolates for name, source in facts.tasks.items() if name in names or task is None)


def _positions_in(batch: Any) -> Tensor | None:
    """Return the batch's ``position_ids``, with -1 at padding."""
    if isinstance(batch, Mapping) and isinstance(positions := batch.get("position_ids"), Tensor):
        return positions.masked_fill(batch["seq_idx"] < 0, -1) if "seq_idx" in batch else positions
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((found for found in map(_positions_in, parts) if found is not None), None)


def _kind_of(argument: object) -> object:
    return argument if isinstance(argument, bool | None) else getattr(argument, "ndim", type(argument))


def _changed(tokens: Tensor, chosen: Tensor) -> Tensor:
    if tokens.is_floating_point():
        return torch.where(chosen[..., None], -tokens, tokens)
    return torch.where(chosen, (tokens + 1) % (tokens.max() + 1), tokens)


def _outputs(backbone: Module, kwargs: dict[str, Any], name: str, tokens: Tensor) -> Tensor:
    """Run the model on these tokens with the noise that its real call will have, and leave everything as it was."""
    device = tokens.device
    buffers = Buffers(backbone)
    saved = copies(buffers.present())
    own_generator = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with torch.no_grad(), generators_preserved(), own_generator:
        outputs: Tensor = backbone.forward(**kwargs | {name: tokens})[0]
    buffers.restore(saved)
    torch.clear_autocast_cache()  # its copies of the weights would give the real call no gradients
    return outputs


def _largest_change(before: Tensor, after: Tensor, chosen: Tensor) -> float:
    """Return it over the chosen tokens, as a share of each one's output."""
    if before.shape[:2] != chosen.shape or not chosen.any():
        return 0.0
    change = (after - before).float().norm(dim=-1) / before.float().norm(dim=-1)
    return float(change[chosen].nan_to_num(0).max())


def _remedy(backbone: Any, kwargs: Mapping[str, Any]) -> str:
    causes = []
    if getattr(kwargs.get("attention_mask"), "ndim", None) == 2:
        causes.append("without an attention_mask, which collators add")
    if kwargs.get("position_ids") is None:
        causes.append("with the batch's position_ids")
    uses_cache = kwargs.get("use_cache")
    if getattr(backbone.config, "use_cache", False) if uses_cache is None else uses_cache:
        causes.append("with use_cache=False")
    if not causes or "position_ids" not in inspect.signature(backbone.forward).parameters:
        return "It ignores position_ids, so use Bucketed in place of Packed."
    return (
        f"Call the model {', and '.join(causes)}. If it still ignores the boundaries, use Bucketed in place of Packed."
    )


Run.with_our_loaders.append(IsolationCheck)
