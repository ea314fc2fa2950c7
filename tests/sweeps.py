"""Sweeps of which ``make test`` runs a few cases, and ``make test-slow`` the rest."""

import pytest


def slow_except(cases, *quick):
    """Return the cases for ``parametrize``. A tuple gives several arguments."""
    cases = list(cases)
    assert set(quick) <= set(cases), quick
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if case in quick else pytest.mark.slow)
        for case in cases
    ]
