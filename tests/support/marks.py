"""Shares the cases of one test out between `make test` and `make test-slow`."""

import pytest


def slow_for(slow, names):
    assert set(slow) <= set(names)
    return [pytest.param(name, marks=pytest.mark.slow) if name in slow else name for name in names]


def slow_but_for(quick, names):
    assert set(quick) <= set(names)
    return slow_for(set(names) - set(quick), names)
