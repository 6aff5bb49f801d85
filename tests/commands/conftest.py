import re
import shlex

import pytest
from support.launches import Printed
from support.processes import succeed

from warmturn.cli.commands import app


@pytest.fixture
def printed(capsys):
    def commands(*flags):
        succeed("print-launch", *shlex.split(" ".join(map(str, flags))))
        blocks = re.findall(r"# (\S+), on (\S+)\n(.*)", capsys.readouterr().out)
        found = {name: Printed(host, shlex.split(line)) for name, host, line in blocks}
        for words in (each.words for each in found.values()):
            for own in {"route", "worker"}.intersection(words):
                app.parse_args(words[words.index(own) :], exit_on_error=False)
        return found

    return commands


@pytest.fixture
def fleet_file(tmp_path):
    def saved(text):
        (tmp_path / "fleet.toml").write_bytes(text.encode())
        return tmp_path / "fleet.toml"

    return saved
