"""What one pass over another library's stream depends on. Each library's module seeds its copy from this."""

from dataclasses import dataclass, replace

from lightning_distpart.order.keys import derive_key


@dataclass(frozen=True)
class PassSettings:
    """A pass is a function of these, and of nothing that earlier passes have done."""

    number: int
    key: int
    """The same on all ranks."""
    presplit: bool
    rank: int
    """0 unless the stream is presplit."""
    world_size: int
    is_shard: bool
    made_for_the_pass: bool
    """Whether a function has just made the stream, with the global generators seeded for this pass."""
    shuffles_alike: bool = False
    """Whether the ranks must shuffle in the same way, because they take their shares afterwards."""

    def at(self, place: int) -> "PassSettings":
        """Return the settings of one stage, with a key of its own."""
        return replace(self, key=derive_key(self.key, "stage", place))

    @property
    def key_of_rank(self) -> int:
        return derive_key(self.key, "rank", self.rank)

    @property
    def shuffle_key(self) -> int:
        return self.key if self.shuffles_alike else self.key_of_rank
