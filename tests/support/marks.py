"""Marks that keep `make test` within its time."""

import pytest


def extended(*values):
    """A case of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.extended)
