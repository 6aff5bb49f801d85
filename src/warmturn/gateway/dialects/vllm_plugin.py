"""vLLM with our plug-in: the relayed hand-off, and pull and drop on its prefix cache as on a built-in worker."""

from dataclasses import replace

import msgspec
from yarl import URL

from warmturn.common.network import url_of
from warmturn.gateway.dialects.base import PARAMS_FIELD, Fetch, Legs, ServerAddress, Upstream, ticket_in
from warmturn.gateway.dialects.vllm_relayed import VllmRelayed
from warmturn.wire.bodies import split_fields
from warmturn.wire.info import ModelCard
from warmturn.wire.kv import PLUGIN_HOST_METRIC, PLUGIN_PORT_METRIC, KvTransferParams, SessionTurn
from warmturn.wire.prometheus import MetricsPage


async def plugin_ports(address: ServerAddress, fetch: Fetch) -> dict[str, int]:
    """By data-parallel rank. Empty for a server without the plug-in."""
    samples = MetricsPage(await fetch(f"{address.url}/metrics") or b"").samples(PLUGIN_PORT_METRIC)
    return {sample.labels.get("engine", "0"): int(sample.value) for sample in samples if 0 < sample.value < 65536}


class VllmPlugin(VllmRelayed):
    def __init__(self, ports: dict[str, int]) -> None:
        self._ports = ports

    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[Upstream]:
        host, page = URL(address.url).host or "", MetricsPage(await fetch(f"{address.url}/metrics") or b"")
        host_tokens = int(
            max((each.value for each in page.samples(PLUGIN_HOST_METRIC) if each.value < 2**53), default=0)
        )
        return [
            replace(
                worker,
                spec=replace(worker.spec, takes_handoff=True, pulls=True, drops=True, host_capacity_tokens=host_tokens),
                bootstrap_url=url_of(host, self._ports[str(worker.rank or 0)], "tcp"),
            )
            for worker in await super().describe(name, address, card, fetch)
        ]

    def direct_body(self, legs: Legs) -> bytes:
        return msgspec.json.encode(legs.fields | {PARAMS_FIELD: _pull(legs)})

    def _hold(self, legs: Legs) -> object:
        return msgspec.structs.replace(_pull(legs), do_remote_decode=True, transfer_id=legs.transfer_id)

    def _ticket(self, legs: Legs, prefill_reply: bytes) -> object:
        assert legs.prefiller is not None
        # A worker that listens on every address does not know which one its peers reach.
        named = {"remote_host": URL(legs.prefiller.url).host, "session": _session(legs)}
        return split_fields(bytes(ticket_in(prefill_reply))) | named


def _session(legs: Legs) -> SessionTurn:
    return SessionTurn(legs.route.session_id, legs.route.turn)


def _pull(legs: Legs) -> KvTransferParams:
    source = URL(legs.source.bootstrap_url or "") if legs.source else URL()
    return KvTransferParams(
        remote_host=source.host, remote_port=source.port, drop_source=legs.route.drop_source, session=_session(legs)
    )
