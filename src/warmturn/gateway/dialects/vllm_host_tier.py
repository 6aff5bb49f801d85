"""vLLM replicas that pull from each other's host tiers, through the offloading connector's `p2p` tier.

Untested on a real engine, since that connector starts only on a GPU. A miss is computed, and nothing is dropped.
"""

from dataclasses import replace

import msgspec
from yarl import URL

from warmturn.common.network import url_of
from warmturn.gateway.dialects.base import PARAMS_FIELD, Fetch, Legs, ServerAddress, Upstream
from warmturn.gateway.dialects.vllm_relayed import VllmRelayed
from warmturn.wire.info import ModelCard


class VllmHostTier(VllmRelayed):
    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[Upstream]:
        host, first_port = URL(address.url).host or "", address.host_tier_port or 0
        return [
            replace(
                worker,
                spec=replace(worker.spec, pulls=True),
                bootstrap_url=url_of(host, first_port + (worker.rank or 0), "tcp"),
            )
            for worker in await super().describe(name, address, card, fetch)
        ]

    def direct_body(self, legs: Legs) -> bytes:
        if legs.source is None:
            return legs.content
        peer = URL(legs.source.bootstrap_url or "")
        source = {"kv_request_id": legs.transfer_id, "remote_host": peer.host, "remote_port": peer.port}
        return msgspec.json.encode(legs.fields | {PARAMS_FIELD: {"remote_kv_source": source}})
