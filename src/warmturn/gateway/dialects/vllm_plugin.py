"""vLLM with our plug-in: the relayed hand-off, and pull, drop and take as on a built-in worker."""

from dataclasses import replace

import msgspec
from yarl import URL

from warmturn.common.network import url_of
from warmturn.gateway.dialects.base import (
    PARAMS_FIELD,
    Fetch,
    Legs,
    RemoteWorker,
    ServerAddress,
    WorkerCall,
    ticket_in,
)
from warmturn.gateway.dialects.vllm_relayed import VllmRelayed
from warmturn.routing import capabilities
from warmturn.routing.model import KvFormat
from warmturn.wire.bodies import Buffers, decode_or_none, split_fields
from warmturn.wire.info import ModelCard
from warmturn.wire.kv import PLUGIN_HOST_METRIC, PLUGIN_PORT_METRIC, KvTransferParams, SessionTurn, Taken
from warmturn.wire.prometheus import MetricsPage


class _TakeAnswer(msgspec.Struct):
    kv_transfer_params: Taken


async def plugin_ports(address: ServerAddress, fetch: Fetch) -> dict[str, int]:
    """By data-parallel rank. Empty for a server without the plug-in."""
    samples = MetricsPage(await fetch(f"{address.url}/metrics") or b"").samples(PLUGIN_PORT_METRIC)
    return {sample.labels.get("engine", "0"): int(sample.value) for sample in samples if 0 < sample.value < 65536}


class VllmPlugin(VllmRelayed):
    # Its host tier is emptied only if asked for.
    flush_path = "/reset_prefix_cache?reset_external=true"

    def __init__(self, ports: dict[str, int]) -> None:
        self._ports = ports

    async def describe(self, name: str, address: ServerAddress, card: ModelCard, fetch: Fetch) -> list[RemoteWorker]:
        host = URL(address.url).host or ""
        page = MetricsPage(await fetch(f"{address.url}/metrics") or b"")
        # The bound leaves out infinity and NaN.
        host_sizes = [int(sample.value) for sample in page.samples(PLUGIN_HOST_METRIC) if 0 <= sample.value < 2**53]
        host_tokens = max(host_sizes, default=0)
        return [
            replace(
                worker,
                spec=replace(worker.spec, capabilities=capabilities.VLLM_PLUGIN, host_capacity_tokens=host_tokens),
                bootstrap_url=url_of(host, self._ports[str(worker.rank or 0)], "tcp"),
            )
            for worker in await super().describe(name, address, card, fetch)
        ]

    def take(self, worker: RemoteWorker, source: RemoteWorker, conversation: SessionTurn) -> WorkerCall:
        """Only a request reaches the plug-in, so the smallest one carries the order."""
        listener = URL(source.bootstrap_url or "")
        params = KvTransferParams(take=conversation, remote_host=listener.host, remote_port=listener.port)
        body = {"model": worker.card.id, "prompt": [0], "max_tokens": 1, PARAMS_FIELD: params}
        return WorkerCall(worker, "/v1/completions", [msgspec.json.encode(body)])

    def taken_in(self, reply: bytes) -> Taken | None:
        answer = decode_or_none(reply, _TakeAnswer)
        return answer.kv_transfer_params if answer else None

    def direct_body(self, legs: Legs) -> Buffers:
        return legs.body.encoded({PARAMS_FIELD: msgspec.structs.replace(_pull(legs), retire=legs.route.retired)})

    def _kv_format(self, card: ModelCard, release: str | None, cache: dict[str, str]) -> KvFormat:
        """A folder's path may differ between hosts. The plug-in compares the weights themselves before any pull."""
        weights = None if (card.root or "").startswith(("/", ".")) else card.root
        return msgspec.structs.replace(super()._kv_format(card, release, cache), connector="ours", weights=weights)

    def _hold(self, legs: Legs) -> object:
        return msgspec.structs.replace(_pull(legs), do_remote_decode=True, transfer_id=legs.transfer_id)

    def _ticket(self, legs: Legs, prefill_reply: bytes) -> object:
        assert legs.prefill_worker is not None
        # A worker that listens on every address does not know which one its peers reach.
        added: dict[str, object] = {
            "remote_host": URL(legs.prefill_worker.url).host,
            "session": legs.route.conversation,
        }
        if legs.route.retired:
            added["retire"] = legs.route.retired
        return split_fields(ticket_in(prefill_reply)) | added


def _pull(legs: Legs) -> KvTransferParams:
    source = URL(legs.source.bootstrap_url or "") if legs.source else URL()
    return KvTransferParams(
        remote_host=source.host,
        remote_port=source.port,
        drop_source=legs.route.drop_source,
        session=legs.route.conversation,
    )
