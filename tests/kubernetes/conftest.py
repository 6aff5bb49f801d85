import pytest
from support.cluster import Cluster

from warmturn.cli.main import run


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace()


@pytest.fixture
def values_of(tmp_path, capsys):
    """`values_of(*flags)` is a file of what `print-values` prints."""

    def written(*flags):
        assert run(["print-values", *map(str, flags)]) == 0
        path = tmp_path / f"values-{len(list(tmp_path.glob('values-*')))}.yaml"
        path.write_text(capsys.readouterr().out)
        return path

    return written
