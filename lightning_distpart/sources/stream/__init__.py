"""Data that can only be iterated."""

from lightning_distpart.sources.stream.source import Stream

__all__ = ["Stream"]
