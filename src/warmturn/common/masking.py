"""Keeping keys out of the settings that we store and log."""

import re
from collections.abc import Iterable
from typing import Any

# Among a server's arguments. The values run up to the next flag, since vLLM's --api-key takes several.
_KEY = re.compile(r"(--[\w-]*(?:key|[-_]token|password|secret))[\s=].*?(?=\s+--[a-z]|$)", re.DOTALL | re.IGNORECASE)


def with_keys_masked(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {
        name: _KEY.sub(r"\1 ***", value) if name.endswith("_server_args") else value
        for name, value in settings
        if not name.endswith("_key")
    }
