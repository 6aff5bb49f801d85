"""GPUs as their data sheets have them: ours, and a user's own."""

from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from warmturn.common.errors import UsageError
from warmturn.common.toml_files import read_toml

_Figure = Annotated[float, msgspec.Meta(ge=0.1, le=1e7)]


class Card(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=80)]
    # Measured runs on it were in the fit.
    is_checked: bool = False
    memory_gb: _Figure
    # Data sheets give it in TB/s, which this refuses.
    memory_gb_per_s: Annotated[float, msgspec.Meta(ge=50, le=1e7)]
    tflops_16_bit: _Figure
    tflops_8_bit: _Figure | None = None
    tflops_4_bit: _Figure | None = None
    # One way, between the GPUs of a node and to the host.
    link_gb_per_s: _Figure
    host_gb_per_s: _Figure = 40
    gpus_per_node: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 8

    @property
    def memory_bytes(self) -> float:
        return self.memory_gb * 1e9


@cache
def bundled_cards() -> dict[str, Card]:
    return msgspec.toml.decode(Path(__file__).with_name("cards.toml").read_bytes(), type=dict[str, Card])


def load_card(path: Path) -> Card:
    """A user's own, on which nothing has been checked. Its keys may be spelt as flags are."""
    _, document = read_toml(path, "a data sheet")
    figures = {key.lower().replace("-", "_"): value for key, value in document.items()}
    try:
        return msgspec.convert({"name": path.stem} | figures | {"is_checked": False}, Card, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path}: {error}") from error
