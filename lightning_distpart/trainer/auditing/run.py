"""The audit of one run of a Trainer."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_distpart.audit import pass_checks
from lightning_distpart.audit.overlap import Shard
from lightning_distpart.audit.report import LoaderReport, Verdict, not_checked
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.auditing.leakage import LeakFinder, Selection
from lightning_distpart.trainer.auditing.relays import Conclude, EvaluationRelay, TrainingRelay
from lightning_distpart.trainer.auditing.watch import Options, Watch
from lightning_distpart.trainer.patches import Patches


class AuditRun:
    """Watches the loaders that a Trainer sets up. All ranks call each method together."""

    def __init__(self, trainer: Trainer, options: Options, leaks: LeakFinder, conclude: Conclude) -> None:
        self._trainer, self._options, self._leaks, self._conclude = trainer, options, leaks, conclude
        self._training: TrainingRelay | None = None
        self._evaluation: list[tuple[Watch, Selection | None]] = []
        self._evaluation_has_idle_ranks = False
        self._team = Team(trainer.world_size)
        self._processed: set[str] = set()
        self._last_epoch: dict[str, list[Shard]] = {}
        self.patches = Patches()
        self.patches.wrap(trainer.strategy, "process_dataloader", self._process)
        internals.on_loaders_ready(self.patches, trainer, self._watch)

    def start_training(self) -> None:
        self._check_leakage()

    def end_training_epoch(self) -> None:
        if self._training is None:
            return
        trainer, replicas = self._trainer, self._check_replicas()
        for watch in self._training.watches:
            if entry := watch.review(final=True):
                reshuffle = pass_checks.check_reshuffle(watch.name, watch.shards, self._last_epoch.get(watch.name))
                self._last_epoch[watch.name] = watch.shards
                if internals.overfits(trainer):
                    reshuffle = not_checked("overfit_batches repeats the batches")
                entry.checks.update(steps=self._training.steps_verdict, reshuffle=reshuffle, replicas=replicas)
                self._conclude(entry, True)

    def end_evaluation(self) -> None:
        if self._trainer.sanity_checking or self._evaluation_has_idle_ranks:
            return
        for watch, held_out in self._evaluation:
            if entry := watch.review(final=True):
                entry.checks["leakage"] = self._leakage(watch, held_out)
                self._conclude(entry, True)

    def _process(self, process: Callable[[Any], Any], loader: Any) -> Any:
        """Compare lengths as far as Lightning's next collective depends on them."""
        loader, trainer = process(loader), self._trainer
        prefix = internals.loader_prefix(trainer)
        self._processed.add(prefix)
        lengths = [math.inf if length is None else length for length in self._team.gather(length_of(loader))]
        has_idle_ranks = min(lengths) == 0 < max(lengths)
        idle_allowed = prefix != "train" and any(
            getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False)
            for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None))
        )
        if has_idle_ranks and idle_allowed:  # such a rank may skip the hooks where the others would wait for it
            self._evaluation_has_idle_ranks = True
            self._say(prefix, {"overlap": not_checked("some ranks have no batches")}, final=True)
        elif has_idle_ranks or min(lengths) < max(lengths) == math.inf:
            self._say(prefix, {"steps": pass_checks.check_lengths(prefix, lengths)})
        return loader

    def _watch(self, loaders: CombinedLoader) -> None:
        prefix = internals.loader_prefix(self._trainer)
        if prefix not in self._processed:
            return
        self._processed.remove(prefix)
        watches = []
        for name, loader in zip(_names(prefix, loaders), loaders.flattened, strict=True):
            watches.append(Watch(name, loader, self._trainer, self._options, training=prefix == "train"))
            self._say(name, watches[-1].checks)
        finds_leaks = "leakage" not in self._options.skip
        if prefix == "train":
            self._training = TrainingRelay(self._trainer, watches, self._options, self._conclude)
            for watch in watches if finds_leaks else ():
                self._leaks.add_training(watch)
        else:
            self._evaluation = [(watch, self._leaks.held_out(watch) if finds_leaks else None) for watch in watches]
            self._check_leakage()
        relay = self._training if prefix == "train" and self._training else EvaluationRelay(watches)
        internals.relay_reads(self.patches, loaders, relay)

    def _check_leakage(self) -> None:
        for watch, held_out in self._evaluation:
            self._say(watch.name, {**watch.checks, "leakage": self._leakage(watch, held_out)})

    def _leakage(self, watch: Watch, held_out: Selection | None) -> Verdict:
        if internals.overfits(self._trainer) or "leakage" in self._options.skip:
            return not_checked("overfit_batches is on")
        return self._leaks.check(watch, held_out)

    def _check_replicas(self) -> Verdict:
        trainer = self._trainer
        if not internals.replicates_with_ddp(trainer) or trainer.world_size == 1 or "replicas" in self._options.skip:
            return not_checked("the model has no whole replicas")
        checksums = {}
        for name, parameter in trainer.lightning_module.named_parameters():
            values = torch.view_as_real(parameter.detach()) if parameter.is_complex() else parameter.detach()
            checksums[name] = (values.sum(dtype=torch.float64).item(), values.abs().sum(dtype=torch.float64).item())
        return pass_checks.check_replicas(self._team.gather(checksums))

    def _say(self, loader: str, checks: dict[str, Verdict], *, final: bool = False) -> None:
        self._conclude(LoaderReport(loader, self._trainer.current_epoch, self._trainer.global_step, checks), final)


def _names(prefix: str, loaders: CombinedLoader) -> list[str]:
    count = len(loaders.flattened)
    keyed = isinstance(loaders.iterables, Mapping) and len(loaders.iterables) == count
    if count == 1 and not keyed:
        return [prefix]
    return [f"{prefix}/{key}" for key in (loaders.iterables if keyed else range(count))]
