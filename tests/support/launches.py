"""What `print-launch` prints, as a shell reads it."""

import json
from dataclasses import dataclass

from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.worker.settings import ModelSettings

VLLM, SGLANG = "--engine vllm", "--engine sglang"


@dataclass
class Printed:
    host: str
    words: list

    def __getitem__(self, name):
        """A flag's value, or a variable's."""
        if name.startswith("--"):
            return self.words[self.words.index(name) + 1] if name in self.words else None
        return next((word.partition("=")[2] for word in self.words if word.startswith(f"{name}=")), None)

    @property
    def connector(self):
        return json.loads(self["--kv-transfer-config"] or "null")


def vllm_fleet(**host):
    engine = EngineSettings(engine_command="true")
    return Fleet(hosts=(FleetSettings(**host),), model=ModelSettings(engine="vllm"), engine=engine)
