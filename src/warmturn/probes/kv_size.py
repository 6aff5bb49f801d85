"""How many bytes of KV a server keeps for each token."""

import re
from contextlib import suppress

from warmturn.common.errors import UsageError
from warmturn.cost.shapes import find_config, kv_elements_per_token
from warmturn.probes.target import Target

# As vLLM's metrics and its description in development mode spell them, and SGLang's description.
_EIGHT_BIT_CACHE = re.compile(rb'\b(?:kv_)?cache_dtype(?:="?|":\s*")(?:fp|int)8')
_FLOAT32_MODEL = re.compile(rb'\bdtype(?:=torch\.|":\s*")float(?:32)?\b')


async def find_kv_bytes_per_token(target: Target, model_path: str | None) -> int | None:
    """None where the model's configuration is not at hand, or its layers keep something other than keys and values."""
    if target.profile:
        return target.profile.kv_bytes_per_token
    for path in filter(None, (model_path, target.server.model.root, target.server.model.id)):
        with suppress(UsageError, OSError, ValueError):
            if (config := find_config(path)) and (elements := kv_elements_per_token(config)):
                return elements * await element_bytes_of(target)
    return None


async def element_bytes_of(target: Target) -> int:
    said = b"".join(
        [(await target.client.control("GET", target.url + path))[1] for path in ("/server_info", "/metrics")]
    )
    return 1 if _EIGHT_BIT_CACHE.search(said) else 4 if _FLOAT32_MODEL.search(said) else 2
