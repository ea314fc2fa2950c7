"""The audit of one run of a Trainer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from lightning.pytorch.utilities import CombinedLoader

from lightning_distpart.audit.auditor import AuditOptions, LoaderAuditor
from lightning_distpart.audit.checks import passes
from lightning_distpart.audit.checks.model import check_replicas, checksum, generator_digests, same_noise
from lightning_distpart.audit.leakage import Selections
from lightning_distpart.audit.observe.records import Settings, Shard
from lightning_distpart.audit.results import PASSED, LoaderReport, Verdict, not_applicable, not_checked
from lightning_distpart.data.foreign import is_from
from lightning_distpart.errors import AuditError
from lightning_distpart.loading.inspection import length_of
from lightning_distpart.trainer.auditing.fetchers import EvaluationFetcher, TrainingFetcher
from lightning_distpart.trainer.auditing.logged import LoggedNames
from lightning_distpart.trainer.hooks.reads import Reads
from lightning_distpart.trainer.hooks.run import Feature, Run
from lightning_distpart.trainer.hooks.table import Order
from lightning_distpart.trainer.internals.loaders import (
    injects_samplers,
    overfits,
    sampler_inside_wrapper,
)
from lightning_distpart.trainer.internals.state import data_parallel_rank, replicates_with_ddp
from lightning_distpart.trainer.skipping.missing import refuse_lone_skips
from lightning_distpart.trainer.watching import RunWatch
from lightning_distpart.trainer.xla import XlaSupport, agree_through_strategy

Conclude = Callable[[LoaderReport, bool], None]
"""Takes a report, and whether its pass is over. It raises what has failed."""


class AuditRun(Feature):
    """Audits the loaders that a Trainer sets up. All ranks call each method together."""

    order = Order.AUDIT
    _evaluation_has_idle_ranks = False
    _generators: list[bytes] | None = None
    """Their digests, as the epoch's first batch found them."""
    _drawn_from: list[bytes] | None = None
    """Those of them that it has changed."""
    _names: LoggedNames | None = None

    def __init__(self, run: Run, options: AuditOptions, trained: Selections, conclude: Conclude) -> None:
        """Make it once the ranks have been launched."""
        super().__init__(run)
        self._options = options
        self._trained = trained
        self._conclude = conclude
        self._training: list[LoaderAuditor] = []
        self._evaluation: list[LoaderAuditor] = []
        self._processed: set[str] = set()
        self._last_epoch: dict[str, list[Shard]] = {}
        agree_through_strategy(run.trainer, run.cleanup)
        run.require(XlaSupport).takes_out = object
        run.require(RunWatch).start()
        if run.trainer.world_size > 1 and "logging" not in options.skip:
            self._names = LoggedNames(run, self._report_names)

    def on_failure(self, error: BaseException) -> None:
        """The frames between the user's call and a check say nothing of its cause, and would bury the message."""
        if isinstance(error, AuditError):
            error.with_traceback(None)

    def start_training(self) -> None:
        refuse_lone_skips(self.run)
        self._check_leakage()

    def start_training_batch(self) -> None:
        if self._generators is None:
            self._generators = generator_digests(self.trainer.strategy.root_device)

    def end_training_batch(self) -> None:
        if self._drawn_from is None and self._generators is not None:
            pairs = zip(self._generators, generator_digests(self.trainer.strategy.root_device), strict=True)
            self._drawn_from = [before for before, after in pairs if before != after]

    def end_training_epoch(self) -> None:
        if not self._training:
            return
        trainer = self.trainer
        noise = same_noise(self.team.gather((data_parallel_rank(trainer)[0], self._drawn_from)))
        self._generators = self._drawn_from = None
        steps = PASSED if trainer.world_size > 1 else not_applicable("one device")
        replicas = self._check_replicas()
        for auditor in self._training:
            if entry := auditor.review(final=True, epoch=trainer.current_epoch, global_step=trainer.global_step):
                reshuffle = passes.check_reshuffle(auditor.name, auditor.shards, self._last_epoch.get(auditor.name))
                self._last_epoch[auditor.name] = auditor.shards
                entry.checks.update(steps=steps, reshuffle=reshuffle, replicas=replicas)
                self._conclude(replace(entry, notes=entry.notes + noise), True)

    def end_evaluation(self) -> None:
        if not (self.trainer.sanity_checking or self._evaluation_has_idle_ranks):
            self._review(self._evaluation, final=True)

    def _review_first_steps(self) -> None:
        self._review(self._training, final=False)
        if self._names is not None:
            self._names.compare()

    def _review(self, auditors: list[LoaderAuditor], *, final: bool) -> None:
        for auditor in auditors:
            if entry := auditor.review(
                final=final, epoch=self.trainer.current_epoch, global_step=self.trainer.global_step
            ):
                self._conclude(entry, final)

    def around_process_loader(self, process: Callable[[object], object], loader: object) -> object:
        """Compare lengths as far as Lightning's next collective depends on them."""
        loader = process(loader)
        trainer = self.trainer
        prefix = self.stage
        self._processed.add(prefix)
        lengths = [math.inf if length is None else length for length in self.team.gather(length_of(loader))]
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
            self._report(prefix, {"steps": passes.check_lengths(prefix, lengths)})
        return loader

    def on_loaders_ready(self, reads: Reads) -> None:
        prefix = self.stage
        if prefix not in self._processed:
            return
        self._processed.remove(prefix)
        trainer = self.trainer
        leaves_whole = is_from(trainer.strategy, "lightning_distpart") or not injects_samplers(trainer)
        auditors = []
        for name, loader in zip(_names(prefix, reads.combined), reads.loaders, strict=True):
            auditor = LoaderAuditor(
                name,
                loader,
                self._options,
                team=self.team,
                data_rank=data_parallel_rank(trainer)[0],
                trained=self._trained,
                training=prefix == "train",
                settings=Settings(leaves_whole, overfits(trainer)),
                unwrap_sampler=sampler_inside_wrapper,
            )
            self._report(name, auditor.checks)
            auditors.append(auditor)
        if prefix == "train":
            self._training = auditors
            checks_steps = "steps" not in self._options.skip
            fail = partial(self._report, prefix)
            reads.add(
                TrainingFetcher(
                    trainer, auditors, checks_steps=checks_steps, fail=fail, review=self._review_first_steps
                )
            )
            return
        self._evaluation = auditors
        if self._names is not None:
            self._names.loaders_may_be_empty = len(auditors) > 1 and None in map(length_of, reads.loaders)
        self._check_leakage()
        reads.add(EvaluationFetcher(auditors))

    def _check_leakage(self) -> None:
        for auditor in self._evaluation:
            self._report(auditor.name, {**auditor.checks, "leakage": auditor.check_leakage()})

    def _check_replicas(self) -> Verdict:
        trainer = self.trainer
        if not replicates_with_ddp(trainer) or trainer.world_size == 1 or "replicas" in self._options.skip:
            return not_applicable("the model has no whole replicas")
        checksums = {name: checksum(parameter) for name, parameter in trainer.lightning_module.named_parameters()}
        return check_replicas(self.team.gather(checksums))

    def _report_names(self, verdict: Verdict) -> None:
        self._report(self.stage, {"logging": verdict}, final=True)

    def _report(self, loader: str, checks: dict[str, Verdict], *, final: bool = False) -> None:
        self._conclude(LoaderReport(loader, self.trainer.current_epoch, self.trainer.global_step, checks), final)


def _names(prefix: str, loaders: CombinedLoader) -> list[str]:
    count = len(loaders.flattened)
    if isinstance(loaders.iterables, Mapping) and len(loaders.iterables) == count:
        return [f"{prefix}/{key}" for key in loaders.iterables]
    if count == 1:
        return [prefix]
    return [f"{prefix}/{number}" for number in range(count)]
