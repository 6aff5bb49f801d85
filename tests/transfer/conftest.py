import importlib.util

import pytest


@pytest.fixture(params=["nixl", "mooncake"])
def library(request):
    """Mooncake listens on every interface, so a test uses it only on a private network."""
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs the {request.param} extra")
    return request.param
