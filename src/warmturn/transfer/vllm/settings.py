"""The plug-in's `kv_connector_extra_config`."""

from typing import Annotated

from msgspec import Meta, Struct

from warmturn.common.network import LOOPBACK
from warmturn.wire.kv import Backend, Name, Port


class PluginSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    host: Name = LOOPBACK
    # Each data-parallel rank takes the next.
    port: Port = 8998
    backend: Backend = "auto"
    rdma_devices: str = ""
    # Of all its ranks together.
    host_cache_bytes: Annotated[int, Meta(ge=0)] = 0
    # An offer waits for the source's step, which can be a long prefill.
    timeout_s: Annotated[float, Meta(gt=0)] = 20.0
