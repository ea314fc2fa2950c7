"""The audit of one run of a Trainer."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_distpart.audit import pass_checks
from lightning_distpart.audit.auditor import AuditOptions, LoaderAuditor
from lightning_distpart.audit.leakage import LeakFinder, Selection
from lightning_distpart.audit.noise import generator_digests, same_noise
from lightning_distpart.audit.observations import Settings, Shard
from lightning_distpart.audit.replicas import check_replicas, checksum
from lightning_distpart.audit.results import LoaderReport, Verdict, not_applicable, not_checked
from lightning_distpart.errors import AuditError
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.runtime.agreement import Team
from lightning_distpart.runtime.foreign import is_from
from lightning_distpart.trainer import internals
from lightning_distpart.trainer.auditing.fetchers import Conclude, EvaluationFetcher, TrainingFetcher
from lightning_distpart.trainer.auditing.logged import LoggedNames
from lightning_distpart.trainer.internals.waits import relay_of, wrap_loops
from lightning_distpart.trainer.patches import Patches
from lightning_distpart.trainer.skipping.missing import refuse_lone_skips
from lightning_distpart.trainer.watching import RunWatch
from lightning_distpart.trainer.xla import DirectReads, agree_through_strategy


class AuditRun:
    """Audits the loaders that a Trainer sets up. All ranks call each method together."""

    def __init__(self, trainer: Trainer, options: AuditOptions, leaks: LeakFinder, conclude: Conclude) -> None:
        self._trainer, self._options, self._leaks, self._conclude = trainer, options, leaks, conclude
        self._training: TrainingFetcher | None = None
        self._evaluation: list[tuple[LoaderAuditor, Selection | None]] = []
        self._evaluation_has_idle_ranks = False
        self._team = Team(trainer.world_size)
        self._processed: set[str] = set()
        self._last_epoch: dict[str, list[Shard]] = {}
        self._generators: list[bytes] | None = None
        """As the epoch's first batch found them."""
        self._drawn_from: list[bytes] | None = None
        self._patches = Patches()
        agree_through_strategy(trainer, self._patches)
        DirectReads(trainer, self._patches, object)
        self._patches.wrap(trainer.strategy, "process_dataloader", self._process)
        internals.on_loaders_ready(self._patches, trainer, self._attach)
        self.watch = RunWatch(trainer, self._patches)
        self.watch.start()
        wrap_loops(self._patches, trainer, _run_loops)
        self._names: LoggedNames | None = None
        if trainer.world_size > 1 and "logging" not in options.skip:
            self._names = LoggedNames(trainer, self._patches, self._report_names)
        refuse_lone_skips(trainer, self._patches)

    def stop(self) -> None:
        """Leave the Trainer and its loaders as they were. A rank may call this alone."""
        self._patches.undo()

    def start_training(self) -> None:
        self._check_leakage()

    def start_training_batch(self) -> None:
        if self._generators is None:
            self._generators = generator_digests(self._trainer.strategy.root_device)

    def end_training_batch(self) -> None:
        if self._drawn_from is None and self._generators is not None:
            pairs = zip(self._generators, generator_digests(self._trainer.strategy.root_device), strict=True)
            self._drawn_from = [before for before, after in pairs if before != after]

    def end_training_epoch(self) -> None:
        if self._training is None:
            return
        noise = same_noise(self._team.gather((internals.data_parallel_rank(self._trainer)[0], self._drawn_from or [])))
        self._generators = self._drawn_from = None
        trainer, replicas = self._trainer, self._check_replicas()
        for auditor in self._training.auditors:
            if entry := self._final_review(auditor):
                reshuffle = pass_checks.check_reshuffle(
                    auditor.name, auditor.shards, self._last_epoch.get(auditor.name)
                )
                self._last_epoch[auditor.name] = auditor.shards
                if internals.overfits(trainer):
                    reshuffle = not_applicable("overfit_batches repeats the batches")
                checks = {"steps": self._training.steps_verdict, "reshuffle": reshuffle, "replicas": replicas}
                notes = (*entry.notes, noise) if noise else entry.notes
                self._conclude(replace(entry, checks=entry.checks | checks, notes=notes), True)

    def end_evaluation(self) -> None:
        if self._trainer.sanity_checking or self._evaluation_has_idle_ranks:
            return
        for auditor, held_out in self._evaluation:
            if entry := self._final_review(auditor):
                checks = {"leakage": self._leakage(auditor, held_out)}
                self._conclude(replace(entry, checks=entry.checks | checks), True)

    def _final_review(self, auditor: LoaderAuditor) -> LoaderReport | None:
        return auditor.review(final=True, epoch=self._trainer.current_epoch, global_step=self._trainer.global_step)

    def _process(self, process: Callable[[object], object], loader: object) -> object:
        """Compare lengths as far as Lightning's next collective depends on them."""
        loader, trainer = process(loader), self._trainer
        prefix = internals.loader_prefix(trainer)
        self._processed.add(prefix)
        lengths = [math.inf if length is None else length for length in self._team.gather(length_of(loader))]
        has_idle_ranks = min(lengths) == 0 < max(lengths)
        only_some_have_lengths = min(lengths) < max(lengths) == math.inf
        idle_allowed = prefix != "train" and any(
            getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False)
            for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None))
        )
        if has_idle_ranks and idle_allowed:  # such a rank may skip the hooks where the others would wait for it
            self._evaluation_has_idle_ranks = True
            if self._names is not None:
                self._names.ranks_may_be_idle = True
            self._report(prefix, {"overlap": not_checked("some ranks have no batches")}, final=True)
        elif has_idle_ranks or only_some_have_lengths:
            self._report(prefix, {"steps": pass_checks.check_lengths(prefix, lengths, _settings(trainer))})
        return loader

    def _attach(self, loaders: CombinedLoader) -> None:
        prefix = internals.loader_prefix(self._trainer)
        if prefix not in self._processed:
            return
        self._processed.remove(prefix)
        auditors = []
        for name, loader in zip(_names(prefix, loaders), loaders.flattened, strict=True):
            auditor = self._new_auditor(name, loader, training=prefix == "train")
            self._report(name, auditor.checks)
            auditors.append(auditor)
        fetcher = self._attach_training(auditors, loaders) if prefix == "train" else self._attach_evaluation(auditors)
        internals.relay_reads(self._patches, loaders, fetcher)

    def _new_auditor(self, name: str, loader: object, *, training: bool) -> LoaderAuditor:
        shard, _ = internals.data_parallel_rank(self._trainer)
        return LoaderAuditor(
            name,
            loader,
            self._options,
            team=self._team,
            rank=self._trainer.global_rank,
            shard=shard,
            training=training,
            settings=_settings(self._trainer),
            unwrap_sampler=internals.sampler_inside_wrapper,
        )

    def _attach_training(self, auditors: list[LoaderAuditor], loaders: CombinedLoader) -> TrainingFetcher:
        self._training = TrainingFetcher(
            self._trainer, auditors, self._options, self._conclude, names=self._names, beneath=relay_of(loaders)
        )
        if "leakage" not in self._options.skip:
            for auditor in auditors:
                self._leaks.add_training(auditor)
        return self._training

    def _attach_evaluation(self, auditors: list[LoaderAuditor]) -> EvaluationFetcher:
        finds_leaks = "leakage" not in self._options.skip
        self._evaluation = [(auditor, self._leaks.held_out(auditor) if finds_leaks else None) for auditor in auditors]
        if self._names is not None:
            lengths = [length_of(auditor.loader) for auditor in auditors]
            self._names.loaders_may_be_empty = len(lengths) > 1 and None in lengths
        self._check_leakage()
        return EvaluationFetcher(auditors)

    def _check_leakage(self) -> None:
        for auditor, held_out in self._evaluation:
            self._report(auditor.name, {**auditor.checks, "leakage": self._leakage(auditor, held_out)})

    def _leakage(self, auditor: LoaderAuditor, held_out: Selection | None) -> Verdict:
        if internals.overfits(self._trainer) or "leakage" in self._options.skip:
            return not_applicable("overfit_batches is on")
        return self._leaks.check(auditor, held_out)

    def _check_replicas(self) -> Verdict:
        trainer = self._trainer
        if not internals.replicates_with_ddp(trainer) or trainer.world_size == 1 or "replicas" in self._options.skip:
            return not_applicable("the model has no whole replicas")
        checksums = {name: checksum(parameter) for name, parameter in trainer.lightning_module.named_parameters()}
        return check_replicas(self._team.gather(checksums))

    def _report_names(self, verdict: Verdict) -> None:
        self._report(internals.loader_prefix(self._trainer), {"logging": verdict}, final=True)

    def _report(self, loader: str, checks: dict[str, Verdict], *, final: bool = False) -> None:
        self._conclude(LoaderReport(loader, self._trainer.current_epoch, self._trainer.global_step, checks), final)


def without_traceback(error: BaseException) -> None:
    """The frames between the user's call and a check say nothing of its cause, and would bury the message."""
    if isinstance(error, AuditError):
        error.with_traceback(None)


def _run_loops(run: Callable[[], object]) -> object:
    """In a spawned or forked rank, no ``on_exception`` hook sees the error."""
    try:
        return run()
    except AuditError as error:
        without_traceback(error)
        raise


def _settings(trainer: Trainer) -> Settings:
    limit = trainer.limit_train_batches
    return Settings(
        has_strategy=is_from(trainer.strategy, "lightning_distpart"),
        strategy_to_suggest=_strategy_to_suggest(trainer),
        has_datamodule=is_from(getattr(trainer, "datamodule", None), "lightning_distpart"),
        injects_samplers=internals.injects_samplers(trainer),
        limits_batches=isinstance(limit, int) or limit != 1.0,
    )


def _strategy_to_suggest(trainer: Trainer) -> str | None:
    """Ours can stand in for plain DDP or one device. In a notebook, Lightning refuses it unless it forks."""
    if type(trainer.strategy).__name__ not in ("DDPStrategy", "SingleDeviceStrategy"):
        return None
    if trainer.strategy.root_device.type == "mps":  # Lightning has no DDP there
        return None
    forks = getattr(trainer.strategy.launcher, "is_interactive_compatible", False)
    return "ddp_partitioned_notebook" if forks or hasattr(sys, "ps1") else "ddp_partitioned"


def _names(prefix: str, loaders: CombinedLoader) -> list[str]:
    count = len(loaders.flattened)
    if isinstance(loaders.iterables, Mapping) and len(loaders.iterables) == count:
        return [f"{prefix}/{key}" for key in loaders.iterables]
    if count == 1:
        return [prefix]
    return [f"{prefix}/{number}" for number in range(count)]
