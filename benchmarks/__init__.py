"""Each case beside its peer, in one run: ``python -m benchmarks [topic ...]``."""
