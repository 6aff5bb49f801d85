"""How far simulations were from measured runs that the fit had not seen."""

from functools import cache
from pathlib import Path

import msgspec

ERRORS_FILE = Path(__file__).with_name("errors.toml")


class TrustRow(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Relative errors, without their signs, on this many measured rows."""

    rows: int
    tpot_p50: float
    tpot_p90: float
    ttft_p50: float
    ttft_p90: float


def expected_error(card_name: str, engine: str) -> TrustRow | None:
    """None where that engine was not measured on that card."""
    return _bundled_errors().get(card_name.strip().lower(), {}).get(engine)


@cache
def _bundled_errors() -> dict[str, dict[str, TrustRow]]:
    return msgspec.toml.decode(ERRORS_FILE.read_bytes(), type=dict[str, dict[str, TrustRow]])
