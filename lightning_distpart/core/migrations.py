"""All that reads data which earlier releases stored: pickled objects, and a stream's saved position.

**Pickles.** The releases 05e306c and 817df4b pickled an object with all its internals, as ``save_hyperparameters`` does
into a checkpoint. `stand_in_for_old_names` lets every name in such a pickle be found. An internal class that is gone
loads as a `Bag`. `from_release` then reads a public object's constructor arguments out of those bags, so nothing here
depends on what the package looks like inside today.

**Positions.** `migrated` turns a stream's location of format versions 1 to 3 into that of version 4.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import numpy as np

from lightning_distpart.data.fingerprint import is_image, leaves
from lightning_distpart.order.keys import int_range
from lightning_distpart.order.shards import Piece, Queue, assign, joined_runs, one_by_one

Values = dict[str, Any]
Location = Mapping[str, Any]

_PACKAGE = "lightning_distpart"
# Every module of the releases, by folder.
_RELEASED_MODULES = {
    "audit": """
        advice auditor batches comparison contents copies dataset_checks fingerprint generators idsets leakage
        logged_names noise observations overlap pass_checks plots probes recording replicas report reseeding results
        sampling summary tally tasks waiting
    """,
    "graph": """
        arrays folders graph neighbors padding readers sampling subgraph
    """,
    "loading": """
        agreement driver feeds feeds.base feeds.bucketed feeds.dealing feeds.indexed feeds.lanes feeds.lap feeds.menu
        feeds.mixers feeds.multitask feeds.pool feeds.raw feeds.samplemix feeds.schedule feeds.sharded feeds.streams
        feeds.whole fetch first_release forwarding inspection joining ledger loader outline probes ranks replay
        reseeding running samplers scatter scatter.distribute scatter.packing scatter.schedule scatter.transfer
        schedule seeding state tap tokens upgrade
    """,
    "order": """
        blend buckets buffer groups keys packing permutation shards shares steps substitutes weighted
    """,
    "previewing": """
        counting meeting rehearsal result runs simulation
    """,
    "runtime": """
        activity agreement bad_samples changes channels channels.base channels.gloo channels.links channels.local
        channels.opening channels.store channels.tensors child collation datasets diagnosis empty_batches feeds fetch
        fingerprint foreign ids isolation lazy_seeding ledger library_seeding notes plan pool purity rank_seeds ranks
        reachable reads schedule seeding source state status_store tables timeouts tolerance watchdog watching
        whereabouts workers
    """,
    "sources": """
        balanced bare base batches bucketed bucketed.indexed bucketed.source bucketed.streamed columns custom facade
        grouped index_feed indexed libraries libraries.hugging_face libraries.hugging_face_shards
        libraries.pass_settings libraries.web_dataset multitask multitask.by_sample multitask.by_step
        multitask.mix_reader multitask.plans multitask.quota multitask.read_ahead multitask.source multitask.task
        own_loader packed packed.documents packed.indexed packed.rows packed.source packed.streamed partition
        rebalance replay samplers scatter scatter.distribute scatter.packing scatter.plan scatter.transfer scattered
        stock stream stream.assignment stream.batching stream.copying stream.counting stream.device_share
        stream.grouping stream.kinds stream.lengths stream.look stream.marks stream.mixed_shards stream.order
        stream.plans stream.position stream.rank_reader stream.readers stream.reading stream.records stream.refills
        stream.remainder stream.shard_list stream.source stream.split_feed stream.status stream.substitutes
        stream.whole stream.windows stream.worker_reader uniform weighted wrappers
    """,
    "trainer": """
        auditing auditing.callback auditing.fetchers auditing.leakage auditing.logged auditing.relays auditing.run
        auditing.watch datamodule driver evaluation internals internals.batches internals.loaders internals.names
        internals.run internals.steps internals.training internals.waits loaders namespaces patches predictions resume
        samples saved skipping skipping.buffers skipping.callback skipping.missing skipping.run skipping.stock_indices
        skipping.votes strategy supervisor token_window upgrading upgrading.choice upgrading.common_end
        upgrading.following upgrading.indexed upgrading.stream_evidence upgrading.streams upgrading.whole_evaluation
        virtual virtual.accumulation virtual.buffers virtual.limits virtual.run watching xla
    """,
}
# The functions and methods that a release's pickle of a running Trainer may name, and that are gone from a module or a
# class which still exists.
_REMOVED_FUNCTIONS = {
    "loading.loader": "_keep_workers _launch",
    "sources.indexed": "_dataset_order",
    "trainer.auditing.callback:PartitionAudit": "_parcel _report_message _stop",
    "trainer.auditing.fetchers": "_never",
    "trainer.auditing.fetchers:TrainingFetcher": "_is_prefetched",
    "trainer.auditing.logged:LoggedNames": "_end_pass _end_steps _log",
    "trainer.auditing.run:AuditRun": "_attach _process _watch stop",
    "trainer.evaluation": "gather_equal_shapes reduce_without_truncating",
    "trainer.internals": "_pickled_as_its_own_class _then_listen _with_parcel sampler_inside_wrapper",
    "trainer.internals.loaders": "_then_listen",
    "trainer.skipping.missing": "_fit",
    "trainer.skipping.run:SkippingRun": "_forward _has_just_skipped _optimize _start_batch",
    "trainer.skipping.stock_indices:StockIndices": "_follow _start_noting",
    "trainer.skipping.votes": "_after_vote _vote_before_syncing",
    "trainer.strategy:_Partitioning": "_prepare",
    "trainer.supervisor": "_is_peek",
    "trainer.supervisor:Supervisor": "_check_loader _fit _set_up_environment _start_epoch _start_fetching",
    "trainer.upgrading.common_end": "_next_batch",
    "trainer.watching:RunWatch": "_run_loops _start_after _stop reporting",
    "trainer.xla": "_end_graph",
}
# What users still hold after loading, apart from the exported classes. Each is looked for in the package as it is now.
# These must keep their attributes, or give new ones a default in the class.
_MOVED_NAMES = """
    AuditReport LoaderReport RankCounts TaskCounts Verdict BadSample Samples Row UniformSubset _reopen
""".split()  # noqa: SIM905


def count_in_steps(checkpoint: dict[str, Any]) -> None:
    """Turn Lightning's count of batches into one of steps, where it counted each virtual device's batch.

    That matters only with several training loaders, whose checkpoints have no position to set the count from.
    """
    if turns := checkpoint.pop("lightning_distpart batches in a step", None):
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
        for counts in (progress[name] for name in ("total", "current") if name in progress):
            unfinished = counts["ready"] - counts["completed"]
            counts.update(dict.fromkeys(counts, counts["ready"] // turns))
            if counts["ready"] and unfinished:
                counts["completed"] -= 1


def unfinished_in_release(validation: str) -> Values:
    """Of the work that follows a step, a release's checkpoint tells only of a validation that was under way."""
    return {"unfinished": ("on_train_batch_end", sys.maxsize, True)} if validation == "running" else {}


class Bag(tuple[Any, ...]):
    """Takes the place of an internal object of a release: a named tuple's fields, or any other object's attributes."""

    def __new__(cls, *fields: Any) -> "Bag":
        return super().__new__(cls, fields)

    def __getattr__(self, name: str) -> Any:
        """What the pickle lacks was a default in the class, or a method."""
        if name.startswith("__"):
            raise AttributeError(name)
        return None


def stand_in_for_old_names() -> None:
    """Let pickle find whatever the releases' modules held. The package calls this once all of it is imported."""
    for folder, names in _RELEASED_MODULES.items():
        for name in names.split():
            path = f"{_PACKAGE}.{folder}.{name}"
            try:
                module = import_module(path)
            except ModuleNotFoundError:
                module = sys.modules[path] = ModuleType(path)
            vars(module)["__getattr__"] = partial(_old_name, path)
    for owner, names in _REMOVED_FUNCTIONS.items():
        for name in names.split():
            setattr(resolve_name(f"{_PACKAGE}.{owner}"), name, _removed)


def _removed(*_: object) -> None:
    """Stand for a function of a release's run. It does nothing, since a model may have kept it as a hook."""


@cache
def _old_name(path: str, name: str) -> Any:
    """Return what stands for a name that a released module no longer has."""
    # No public function was pickled from a module that still exists, so a mistaken import of one can fail as usual.
    if name.startswith("__") or (name[0].islower() and "__file__" in vars(sys.modules[path])):
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    if name in (*_MOVED_NAMES, *sys.modules[_PACKAGE].__all__, *sys.modules[f"{_PACKAGE}.graph"].__all__):
        modules = (vars(module) for known, module in list(sys.modules.items()) if known.startswith(_PACKAGE))
        return next(module[name] for module in modules if name in module)
    return type(name, (Bag,), {"__module__": path})


def from_release(name: str, old: Values, found: Values) -> tuple[Values, Values]:
    """Return the constructor arguments of a public object that a release pickled, and the attributes to set after it.

    Args:
        name: The object's public class.
        old: The attributes that were pickled.
        found: The arguments that are among those under their own names.
    """
    convert, internals = _RELEASED_CLASSES[name]
    dropped = {*internals.split(), *found, *(f"_{argument}" for argument in found)}
    attributes = {
        key: value
        for key, value in old.items()
        if key not in dropped and not key.startswith(("_DataLoader__", "_PartitionedDataModule__"))
    }
    arguments = found | convert(old, attributes)
    if "classmethod" in arguments:  # from_shards has no such option
        arguments.pop("presplit", None)
    return arguments, attributes


# Each of the following returns the arguments that the release did not keep under their names. It may add to ``kept``.


def _nothing_more(old: Values, kept: Values) -> Values:
    return {}


def _weighted(old: Values, kept: Values) -> Values:
    # With replacement, the table holds running totals. Their differences add up to the same bits again.
    return {"weights": np.diff(old["_table"], prepend=0) if old["_replacement"] else old["_table"]}


def _balanced(old: Values, kept: Values) -> Values:
    """Only each class's draws in an epoch were stored, to 24 binary places. The kept digests name the given shares."""
    sizes = old["_class_sizes"]
    labels = np.repeat(int_range(len(sizes)), sizes)[np.argsort(old["_members"])]
    draws = old["_quotas"]._whole + old["_quotas"]._fractions / 2**24
    is_drawn = draws > 0
    draws[is_drawn] -= (draws.sum() - old["_num_samples"]) / is_drawn.sum()  # so that they are rounded as before
    return {"labels": labels, "proportions": draws}


def _grouped(old: Values, kept: Values) -> Values:
    kept["_keys"] = old["_keys"]
    return {"keys": old["_codes"]}


def _bucketed(old: Values, kept: Values) -> Values:
    inner: Any = old.get("_inner")
    if _is_stream(inner):
        grouping = inner.__dict__.pop("_grouping")
        return {
            "dataset": inner,
            "lengths": grouping._lengths,
            "max_tokens": grouping._max_tokens,
            "on_oversize": grouping._on_oversize,
        }
    indexed = old if inner is None else vars(inner)  # in the first release, Bucketed was the indexed source itself
    return {
        "dataset": indexed["dataset"],
        "lengths": indexed["_lengths"],
        "max_tokens": indexed["_max_tokens"],
        "on_oversize": "skip" if indexed["_skipped"] else "isolate",
    }


def _packed(old: Values, kept: Values) -> Values:
    inner: Any = old["_inner"]
    if _is_stream(inner):
        grouping = inner.__dict__.pop("_grouping")
        return {"data": inner, "on_oversize": grouping._on_oversize, **vars(grouping._format)}
    on_oversize = "split" if inner._split else "truncate"
    return {"data": inner._documents, "lengths": inner._lengths, "on_oversize": on_oversize, **vars(inner._format)}


def _is_stream(source: object) -> bool:
    return "_grouping" in getattr(source, "__dict__", ())


def _stream(old: Values, kept: Values) -> Values:
    if "_kind" in old:
        kind = dict(vars(old["_kind"]))
        options = dict(vars(kind["options"]))
        is_presplit = type(old["_kind"]).__name__ == "PresplitStream"
    else:  # the first release had one class for all kinds
        kind = {"dataset": old["dataset"], "shards": old["_shards"], "sizes": old["_sizes"]}
        options = {}
        is_presplit = old["_presplit"]
    data = kind["dataset"]
    sizes = kind.get("sizes")
    if "grouping" in kind:  # the Packed or Bucketed that holds this stream takes it from here
        kept["_grouping"] = kind["grouping"]
        sizes = kind["_given_sizes"]
    if kind.get("shards") is None:
        return {"iterable": data, "presplit": is_presplit, **options}
    if sizes is None and (kind.get("is_uncounted") or kind.get("has_fixed_windows")):
        sizes = "count"
    shards = {"shards": kind["shards"], "read": data}
    if type(data).__name__ == "HuggingFaceShards":
        shards = {"shards": vars(data)["dataset"]}
    return {"classmethod": "from_shards", "sizes": sizes, "open_shards": kind.get("_open_shards"), **shards, **options}


def _rebalance(old: Values, kept: Values) -> Values:
    return {"proportions": old["_shares"], "rate": old["_rate"] if old["_method"] == "hybrid" else None}


def _task(old: Values, kept: Values) -> Values:
    return {"source": vars(old["source"]).get("_custom", old["source"])}


def _neighbors(old: Values, kept: Values) -> Values:
    nodes = old["dataset"]
    sampler = vars(old["_sampler"])
    return {
        "graph": sampler["graph"],
        "nodes": nodes.indices,
        "fanouts": sampler["fanouts"],
        "pad": vars(nodes.dataset)["_pad"],
    }


def _loader(old: Values, kept: Values) -> Values:
    schedule = old["sampler"]
    flags = {name: getattr(schedule, name) for name in ("_epoch_was_set", "_just_restored", "_epoch_offset")}
    kept["_position"] = {"start": tuple(schedule.start), "reached": tuple(schedule.reached), "flags": flags}
    context = old["_DataLoader__multiprocessing_context"]
    reserved = dict.fromkeys(["sampler", "batch_sampler", "dataset"])
    if "Bucketed" in (
        kind.__name__ for kind in type(old["source"]).__mro__
    ):  # these had no effect, and are now refused
        reserved |= dict.fromkeys(["batch_size", "global_batch_size"])
    return {**_task(old, kept), **reserved, "seed": schedule.seed, "multiprocessing_context": context}


def _sampler(old: Values, kept: Values) -> Values:
    arguments = {"rank": old["_given_rank"], "num_replicas": old["_given_replicas"]}
    if "_draws" in old:
        arguments["num_samples"] = old["_draws"]
    return arguments


def _audit(old: Values, kept: Values) -> Values:
    kept["_report"] = old["report"]
    return dict(vars(old["_options"]))


def _skip_bad_steps(old: Values, kept: Values) -> Values:
    kept["_state"] = {"skipped_steps": vars(old["_history"])["steps"]}
    return {}


_OF_DATASET = "dataset _size _selection _num_samples _digest "
# For each public class: how to find its arguments, and the attributes that its constructor makes again.
_RELEASED_CLASSES: dict[str, tuple[Callable[[Values, Values], Values], str]] = {
    "Uniform": (_nothing_more, _OF_DATASET),
    "Weighted": (_weighted, _OF_DATASET + "_totals _table"),
    "Balanced": (_balanced, _OF_DATASET + "_quotas _members _class_sizes _class_starts"),
    "Grouped": (_grouped, _OF_DATASET + "_codes _counts _last_arranged"),
    "Bucketed": (_bucketed, _OF_DATASET + "_inner _buckets _skipped _bounds"),
    "Packed": (_packed, "_inner"),
    "Neighbors": (_neighbors, _OF_DATASET + "_sampler _shuffle"),
    "Stream": (_stream, "dataset _kind _shards _sizes _owner"),
    "Rebalance": (_rebalance, "_shares"),
    "MultiTask": (_nothing_more, "dataset"),
    "Task": (_task, ""),
    "Scattered": (_nothing_more, "dataset _size _delivered _delivered_for"),
    "PartitionedLoader": (_loader, "_workers _driver _reading_thread _iterator _kept _dataset_kind"),
    "PartitionedSampler": (_sampler, "_source _given_rank _given_replicas"),
    "DistributedWeightedSampler": (_sampler, "_source _given_rank _given_replicas _draws"),
    "PartitionedDataModule": (_nothing_more, "trainer"),
    "PartitionAudit": (_audit, "report _options _leaks _run _trainer _warned _passes_of_run _token log log_dict"),
    "SkipBadSteps": (_skip_bad_steps, "_history _run _indices"),
}


def without_retired_options(identity: Mapping[str, Any]) -> Values:
    """Format versions up to 3 counted ``on_exhausted`` as part of the data."""
    return {name: value for name, value in identity.items() if name.rpartition(": ")[2] != "on_exhausted"}


OrderOfPass = Callable[[int], Sequence[Any]]
"""Returns the usual order of the shards in a pass."""


def migrated(old: Location, num_shards: int, order_of: OrderOfPass, *, endless: bool) -> Location:
    """Return a stream's location of format versions 1 to 3 in the form of version 4.

    There were two forms: a place in a stream that every reader passed over, and each rank's queues of unread pieces. In
    the second, ranks could be in different passes. What they had left of all those becomes one pass.
    """
    if "ranks" not in old:
        return _from_whole(old, num_shards)
    first = old["pass"]
    ranks = old["ranks"]
    passes = [first + rank.get("ahead", 0) for rank in ranks]
    new = {
        "pass": max(passes),
        "batch_size": old["batch_size"],
        "order": None if min(passes) > first else old.get("order"),
    }
    devices = [_share(rank, keeps_repeats=not (endless or old.get("order"))) for rank in ranks]
    if min(passes) == max(passes):
        return {**new, "devices": devices}
    if not num_shards:  # each rank goes on in its own pass of its own stream
        return {**new, "devices": devices, "order": [order_of(number)[0] for number in passes]}
    unread = list(_unread(old, devices, passes, num_shards, order_of))
    places = {shard: place for place, shard in enumerate(dict.fromkeys(shard for shard, _ in unread))}
    queue = joined_runs(piece._replace(first=places[shard]) for shard, piece in unread)
    return {"pass": max(passes), "devices": [{"queues": [queue]}], "order": list(places)}


def _from_whole(old: Location, num_shards: int) -> Location:
    place = old.get("place", 0)
    mark = old.get("last")
    count = len(old["order"]) if "order" in old else num_shards or 1
    start = 0 if mark is None else mark[0] + 1
    skip = 0
    if "place" not in old and num_shards:  # version 1 does not say which shard was under way
        skip = old["offset"]
    elif "place" not in old:
        start = old["offset"]
    pieces = [Piece(place, start=start, mark=mark), Piece(place + 1, count - place - 1)]
    share = {"queues": [[piece for piece in pieces if piece.first < count]], "own_state": old.get("own_state")}
    return {"pass": old["pass"], "count": old["position"], "skip": skip, "order": old.get("order"), "devices": [share]}


def _share(rank: Location, *, keeps_repeats: bool) -> dict[str, Any]:
    def with_mark(piece: Piece) -> Piece:
        passed = [mark for place, *mark in rank.get("last", ()) if place == piece.first and mark[0] < piece.start]
        return piece._replace(mark=max(passed, default=None))

    if rank["lap"] and not keeps_repeats:  # it had been through its own share
        return {"queues": [[] for _ in rank["lanes"]]}
    queues = [[with_mark(Piece(*values)) for values in lane] for lane in rank["lanes"]]
    return {"queues": queues, "turn": rank["turn"], "lap": rank["lap"], "own_state": rank.get("own_state")}


def _unread(
    old: Location, devices: list[dict[str, Any]], passes: list[int], num_shards: int, order_of: OrderOfPass
) -> Iterator[tuple[tuple[Any, ...], Piece]]:
    """Yield what the ranks had left, with their shares of the passes that others had gone on to."""
    ranks = len(devices)
    workers = len(devices[0]["queues"])
    shares = assign([Piece(0, num_shards)], ranks, workers)
    took_turns = num_shards % ranks and num_shards > ranks * workers  # with the shares that have a shard more
    for number in range(min(passes), max(passes) + 1):
        for rank, own_pass in enumerate(passes):
            order = order_of(number)
            queues: list[Queue] = []
            if own_pass < number:
                queues = shares[(rank + number) % ranks if took_turns else rank]
            elif own_pass == number:
                queues = devices[rank]["queues"]
                order = (number == old["pass"] and old.get("order")) or order
            yield from ((tuple(order[piece.first]), piece) for queue in queues for piece in one_by_one(queue))


def with_images_decoded(sample: Any) -> Any:
    """Those versions knew an image by its pixels, even if the stream had only opened it."""
    with suppress(OSError):
        for image in filter(is_image, dict(leaves(sample)).values()):
            image.load()
    return sample
