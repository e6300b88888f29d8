"""Fixtures for every test."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from support import isa_level

settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(params=["avx512", "avx2", "reference"])
def level(request):
    """Run the test on each ISA level that the host has, and on the reference."""
    with isa_level(request.param):
        yield request.param


@pytest.fixture(params=["avx512", "avx2"])
def native(request):
    """Run the test on each ISA level that the host has."""
    with isa_level(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
