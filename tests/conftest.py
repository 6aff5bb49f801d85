import os
from pathlib import Path

import pytest
from hypothesis import settings
from support.hosting import Host

# Several workers share this process, and spinning thread pools would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def host():
    with Host() as started:
        yield started


@pytest.fixture(scope="module")
def module_host():
    with Host() as started:
        yield started


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, **config)` is the folder of a small model with random weights."""
    from support.checkpoints import save_checkpoint

    folders = {}

    def folder_of(family="qwen3", **config):
        key = repr((family, config))
        if key not in folders:
            folders[key] = save_checkpoint(tmp_path_factory.mktemp(family), family, **config)
        return str(folders[key])

    return folder_of


@pytest.fixture
def gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture
def real_traces():
    if "WARMTURN_TRACES" not in os.environ:
        pytest.skip("set WARMTURN_TRACES to a folder of public traces, laid out as in docs/traces.md")
    return Path(os.environ["WARMTURN_TRACES"])
