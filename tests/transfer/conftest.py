import importlib.util

import pytest
from support.plugin import StandIn

from warmturn.connector import Terms


@pytest.fixture(params=["nixl", "mooncake"])
def library(request):
    """Mooncake listens on every interface, so a test uses it only on a private network."""
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs the {request.param} extra")
    return request.param


@pytest.fixture
def stand_in():
    started = []

    def start_one(lease_s=30, secret="", **options):
        started.append(StandIn(Terms("model", timeout_s=2, lease_s=lease_s, secret=secret), **options))
        return started[-1]

    yield start_one
    for each in started:
        each.close()
