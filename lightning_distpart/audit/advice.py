"""Remedies that fit the run: none that is in use already, and none that would raise or change nothing."""

from collections.abc import Sequence

from lightning_distpart.audit.observations import Identification, RankSetup, Settings
from lightning_distpart.audit.results import listed

_SPLIT_BY_RANK = "make the stream keep its own share, by rank and get_worker_info()"
_ONE_SHUFFLE = "shuffle with the global generators, or with one seed on all ranks"
_IF_THE_MODEL_SPLITS = (
    ' If the model itself takes its rank\'s part of each batch, all is well: pass PartitionAudit(skip=("overlap",)).'
)


def either(*options: str | None) -> str:
    """Join the options that apply into a sentence."""
    text = ", or ".join(filter(None, options))
    return f"{text[0].upper()}{text[1:]}."


def use_strategy(settings: Settings) -> str | None:
    return settings.strategy_to_suggest and f"use Trainer(strategy='{settings.strategy_to_suggest}')"


def use_datamodule(setup: RankSetup) -> str | None:
    if setup.sampling.ours or setup.settings.has_datamodule:
        return None
    return "give the whole dataset to a PartitionedDataModule"


def for_uneven_steps(settings: Settings, *, training: bool) -> str:
    datamodule = None if settings.has_datamodule else "give the whole of the data to a PartitionedDataModule"
    if not training:
        return either("give every rank a batch", datamodule)
    if settings.limits_batches:
        return either("lower limit_train_batches to the shortest rank's number of batches", datamodule)
    return either("cut all ranks to the shortest with Trainer(limit_train_batches=...)", datamodule)


def for_own_datasets(setup: RankSetup) -> str:
    """Say what to do if the ranks' datasets differ on purpose."""
    steps = ["use a plain DataLoader with no distributed sampler"]
    if setup.settings.injects_samplers:
        steps.append("set Trainer(use_distributed_sampler=False)")
    return f"If each rank is meant to own different data, {' and '.join(steps)}."


def for_peers(setup: RankSetup) -> str:
    if setup.sampling.ours:
        return (
            "Draw from the global generators or sample_seed(), and split and seed anything else by the data-parallel "
            "rank in trainer.distributed_sampler_kwargs."
        )
    return either(
        "split and seed by the data-parallel rank in trainer.distributed_sampler_kwargs", use_datamodule(setup)
    )


def for_padding(setup: RankSetup) -> str:
    # The Strategy leaves alone a sampler that splits by rank in a way of its own.
    replaced = setup.sampling.stock_split or (setup.sampling.wrapped and not setup.sampling.split_twice)
    strategy = use_strategy(setup.settings) if replaced else None
    remedy = either(strategy, use_datamodule(setup), "evaluate on one device")
    return f"To score each sample once, {remedy[0].lower()}{remedy[1:]}"


def for_uneven_stream(setup: RankSetup) -> str:
    if not setup.sampling.ours:
        return f"Check that {setup.sampling.name} means to leave samples out."
    return (
        "The ranks' shares of the stream are uneven. Leave on_exhausted='stop' out, so that they share their batches."
    )


def for_workers(setups: Sequence[RankSetup]) -> str:
    # On several ranks the stream may differ between them, and then the Strategy leaves its workers as they are.
    alone = len(setups) == 1 and setups[0].sampling.kind == "stream"
    strategy = use_strategy(setups[0].settings) if alone else None
    return either("make each worker keep its own share, by get_worker_info()", strategy)


def for_overlap(setups: Sequence[RankSetup], identification: Identification, *, identical: bool) -> tuple[str, str]:
    """Return the cause and the remedy. ``identical`` says that all ranks began with the same samples in one order."""
    first = setups[0]
    if first.sampling.kind == "queue":
        return (
            "The dataset ignores the index, so no sampler can split it.",
            "Fill each rank's queue from its own share of the data, or from its own seed.",
        )
    if first.sampling.kind == "opaque":
        return (
            f"{first.sampling.name} makes its batches in a way of its own, which does not split them among the ranks.",
            either("give each rank its own share, by trainer.global_rank", use_datamodule(first)),
        )
    if first.sampling.ours and not first.sampling.presplit:
        return (
            "The loader gives each draw to one rank, so the data itself holds these samples several times.",
            'Remove the duplicates, or accept them with PartitionAudit(skip=("overlap",)).',
        )
    if not first.sampling.indexed:
        return _for_stream(first, identical=identical)
    if identification != "indices":
        return (
            "No sampler splits one shared dataset, and the ranks' own datasets have samples in common.",
            either("give each rank a different part of one list, in one order", use_datamodule(first)),
        )
    return _for_sampler(setups, identical=identical)


def _for_stream(setup: RankSetup, *, identical: bool) -> tuple[str, str]:
    settings, strategy = setup.settings, use_strategy(setup.settings)
    if setup.sampling.presplit and settings.has_strategy and not identical:
        return (
            "The ranks' shares of the stream overlap: a stream that differs between ranks is taken as already split.",
            either(f"{_ONE_SHUFFLE}, so that the Strategy can split it (without presplit=True)", _SPLIT_BY_RANK),
        )
    if setup.sampling.is_users_own:
        return "The Strategy cannot split this stream, for the reason in its warning.", either(_SPLIT_BY_RANK)
    if setup.sampling.presplit:
        unsplit = "leave presplit=True out" if identical else f"leave presplit=True out and {_ONE_SHUFFLE}"
        return "The stream is taken as already split, but the ranks' shares overlap.", either(unsplit, _SPLIT_BY_RANK)
    if identical:
        return (
            "Each of them reads the whole stream: Lightning does not split an iterable.",
            either(strategy, _SPLIT_BY_RANK),
        )
    return (
        "The ranks' shares of the stream overlap: Lightning does not split an iterable.",
        either(_SPLIT_BY_RANK, strategy and f"leave it whole, {_ONE_SHUFFLE}, and then {strategy}"),
    )


def _for_sampler(setups: Sequence[RankSetup], *, identical: bool) -> tuple[str, str]:
    samplings = [setup.sampling for setup in setups]
    first, settings = samplings[0], setups[0].settings
    # The Strategy leaves alone a sampler that gives the ranks different samples, unless Lightning would deal it out.
    cured = first.stock_split or (first.wrapped and not first.split_twice) or (identical and first.place is None)
    # With Lightning's samplers off, it takes a default one to mean that the data is not to be split.
    cured &= settings.injects_samplers or first.name not in ("RandomSampler", "SequentialSampler")
    others = (use_strategy(settings) if cured else None, use_datamodule(setups[0]))
    if first.place is not None and len({sampling.place for sampling in samplings}) < len(samplings):
        return (
            f"Several of them gave their {first.name} the same rank and size, such as {first.place}.",
            either("give it the global rank and the world size", use_datamodule(setups[0])),
        )
    if first.wrapped:
        return (
            f"Lightning deals out the draws of {first.name}, and those differ between the ranks.",
            either("give the sampler a generator with one seed on all ranks", *others),
        )
    if len(seeds := dict.fromkeys(sampling.seed for sampling in samplings)) > 1 and not identical:
        return (
            f"Each rank shuffles with its own seed ({listed(seeds)}), so the shares are cut from different orders.",
            either(f"give {first.name} one seed on all ranks", *others),
        )
    if first.repeats:
        return (
            f"Each rank runs its own {first.name} from the same seed.",
            either("give it a generator that is seeded by the rank", *others),
        )
    if first.place is None and first.repeats is False:
        injection = None if settings.injects_samplers else "leave use_distributed_sampler on"
        return (
            f"Nothing splits the data: each rank runs its own {first.name}, and their samples are not disjoint.",
            either("use PartitionedSampler", injection, *others) + (_IF_THE_MODEL_SPLITS if identical else ""),
        )
    return (
        f"{first.name} does not split by rank, or each rank shuffles with its own seed or epoch before it does.",
        either("cut all shares from one order", *others),
    )
