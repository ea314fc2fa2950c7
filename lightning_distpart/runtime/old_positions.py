"""A stream's location as format versions 1 to 3 saved it, turned into that of version 4.

There were two forms: a place in a stream that every reader passed over, and each rank's queues of unread pieces. In the
second, ranks could be in different passes. What they had left of all those becomes one pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lightning_distpart.order.shards import Piece, Queue, assign, joined_runs, one_by_one
from lightning_distpart.runtime.fingerprint import is_image, leaves
from lightning_distpart.runtime.state import Location, read_count

OrderOfPass = Callable[[int], Sequence[Any]]
"""Returns the usual order of the shards in a pass."""


def migrated(old: Location, num_shards: int, order_of: OrderOfPass, *, endless: bool) -> Location:
    if "ranks" not in old:
        return _from_whole(old, num_shards)
    first, ranks = read_count(old, "pass"), old["ranks"]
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
    place, mark, offset = old.get("place", 0), old.get("last"), read_count(old, "offset")
    count = len(old["order"]) if "order" in old else num_shards or 1
    start, skip = 0 if mark is None else mark[0] + 1, 0
    if "place" not in old:  # version 1 does not say which shard was under way
        start, skip = (0, offset) if num_shards else (offset, 0)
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
    ranks, workers = len(devices), len(devices[0]["queues"])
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
