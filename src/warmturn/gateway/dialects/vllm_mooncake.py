"""vLLM with its own Mooncake connector: the router names the transfer, and the bootstrap port names the engine."""

from dataclasses import replace

import msgspec
from yarl import URL

from warmturn.common.errors import UsageError
from warmturn.gateway.dialects.base import Fetch, Legs, RemoteWorker, ServerAddress
from warmturn.gateway.dialects.vllm_relayed import HOLD, VllmRelayed
from warmturn.wire.errors import ApiError
from warmturn.wire.info import ModelCard


class _MooncakeRank(msgspec.Struct):
    engine_id: str


class VllmMooncake(VllmRelayed):
    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[RemoteWorker]:
        bootstrap_url = str(URL(address.url).origin().with_scheme("http").with_port(address.bootstrap_port))
        try:
            ranks = msgspec.json.decode(await fetch(f"{bootstrap_url}/query") or b"", type=dict[str, _MooncakeRank])
            return [
                replace(worker, bootstrap_url=bootstrap_url, engine_id=ranks[str(worker.rank or 0)].engine_id)
                for worker in await super().describe(name, address, card, fetch)
            ]
        except (msgspec.DecodeError, KeyError) as error:
            raise UsageError(f"{bootstrap_url}/query names no engine: check --bootstrap-port") from error

    def _hold(self, legs: Legs) -> object:
        return HOLD | {"transfer_id": legs.transfer_id}

    def _ticket(self, legs: Legs, prefill_reply: bytes) -> object:
        assert legs.prefill_worker is not None
        # Anthropic's API has no way to ignore an end token.
        if b'"stop_reason":"end_turn"' in prefill_reply:
            raise ApiError("its one token ended the answer, so it kept no blocks", status=502)
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": legs.transfer_id,
            "remote_engine_id": legs.prefill_worker.engine_id,
            "remote_bootstrap_addr": legs.prefill_worker.bootstrap_url,
        }
