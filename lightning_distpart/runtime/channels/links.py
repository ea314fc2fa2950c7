"""Unix sockets between all ranks of one host, for messages that are small enough never to fill a socket's buffer."""

import os
import socket
import struct
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from lightning_distpart.runtime.channels.base import Channel

_SECONDS_TO_CONNECT = 2.0
_NUMBER = struct.Struct("i")
_open_links: "weakref.WeakSet[Links]" = weakref.WeakSet()


class Links:
    """Each rank sends to all others and then reads, so a gather can be begun long before its result is needed.

    Args:
        sockets: By peer.
        room: The bytes of the largest message.
    """

    def __init__(self, rank: int, sockets: dict[int, socket.socket], room: int) -> None:
        self.room, self._rank, self._sockets = room, rank, sockets
        self._unread = {peer: bytearray() for peer in sockets}
        self._under_way: deque[dict[int, bytes]] = deque()
        """The messages that have come so far, of each gather that is not complete."""
        self.close = weakref.finalize(self, _close, list(sockets.values()))
        _open_links.add(self)

    def start_gather(self, message: bytes) -> Callable[[], list[bytes]]:
        """Return the function that waits for every rank's message."""
        self._under_way.append(messages := {self._rank: message})
        frame = _NUMBER.pack(len(message)) + message
        for link in self._sockets.values():
            with suppress(OSError):  # that rank is gone, as reading from it will say
                link.sendall(frame)
        return partial(self._finish, messages)

    def set_timeout(self, seconds: float) -> None:
        for link in self._sockets.values():
            link.settimeout(seconds)

    def hang_up(self) -> None:
        """End every rank's wait for this one, now and later."""
        for link in self._sockets.values():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _finish(self, messages: dict[int, bytes]) -> list[bytes]:
        # Earlier gathers come first, even one that nobody waits for any more, as after Ctrl-C.
        while len(messages) <= len(self._sockets):
            oldest = self._under_way[0]
            for peer in self._sockets:
                if peer not in oldest:
                    oldest[peer] = self._receive(peer)
            self._under_way.popleft()
        return [messages[rank] for rank in range(len(messages))]

    def _receive(self, peer: int) -> bytes:
        unread = self._unread[peer]
        while len(unread) < _NUMBER.size or len(unread) < (end := _NUMBER.size + _NUMBER.unpack_from(unread)[0]):
            unread += self._more_from(peer)
        message = bytes(unread[_NUMBER.size : end])
        del unread[:end]
        return message

    def _more_from(self, peer: int) -> bytes:
        link, fault = self._sockets[peer], f"Connection closed by peer: rank {peer} has ended or given up."
        try:
            if data := link.recv(4096):
                return data
        except TimeoutError:
            fault = f"Timed out waiting {link.gettimeout():g} s for rank {peer}."
        except ConnectionError:
            pass
        self.hang_up()
        raise RuntimeError(fault)


def connect(channel: Channel) -> Links | None:
    """All ranks call it together. Return None, on all, unless each can reach all others' sockets."""
    sockets: dict[int, socket.socket] = {}
    with ExitStack() as temporary, ExitStack() as unless_connected:
        path, room = None, 0
        with suppress(Exception):  # Windows has no AF_UNIX, and a test runner may forbid sockets with any error
            listener = temporary.enter_context(socket.socket(socket.AF_UNIX))
            # Only this user can enter the folder, so no one else's message is ever unpickled.
            listener.bind(os.path.join(temporary.enter_context(tempfile.TemporaryDirectory()), "rank"))
            listener.listen(channel.size)
            path = listener.getsockname()
        if not all(paths := channel.gather(path)):
            return None
        with suppress(OSError):  # as when a rank is on another host
            for peer in range(channel.rank):
                link = sockets[peer] = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
                link.settimeout(_SECONDS_TO_CONNECT)
                link.connect(paths[peer])
                link.sendall(_NUMBER.pack(channel.rank))
            room = listener.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 4  # a rank is at most two messages ahead
        if not (room := min(channel.gather(room))):
            return None
        for _ in range(channel.rank + 1, channel.size):
            link = listener.accept()[0]
            sockets[_NUMBER.unpack(link.recv(_NUMBER.size))[0]] = link
        unless_connected.pop_all()
    return Links(channel.rank, dict(sorted(sockets.items())), room)


def _close(sockets: list[socket.socket]) -> None:
    for link in sockets:
        link.close()


def _leave_to_parent() -> None:
    """A forked worker must not write to its rank's sockets, or keep them open when that has died."""
    for links in _open_links:
        links.close()
        links.room = -1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
