"""The quick form of the scenarios that need no daemon."""

import pytest

from tests.faults.quick import run_quick


@pytest.mark.parametrize("scenario", ["crashes", "cuts", "turns", "deletions", "protocol", "mutants", "fuzz"])
def test_the_promises_hold(scenario, tmp_path):
    run_quick(scenario, tmp_path)
