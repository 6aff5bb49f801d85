"""One hand-off between two servers, in each form that engines speak. The pull is timed apart from the prefill."""

import asyncio
import random
import uuid
from contextlib import suppress
from dataclasses import dataclass

from msgspec import Struct
from yarl import URL

from warmturn.common.errors import UsageError, require
from warmturn.measure.client import Client
from warmturn.measure.exchange import Exchange
from warmturn.measure.servers import get_if_served
from warmturn.probes.target import Target


class _BootstrapRank(Struct):
    engine_id: str


@dataclass(frozen=True)
class HandoffLegs:
    prefill: Exchange
    # None if the prefill failed.
    pull: Exchange | None


class Handoffs:
    def __init__(self, source: Target, destination: Target, form: str, source_port: int, destination_port: int) -> None:
        """The ports are bootstrap ports. The form `auto` is settled by the source's first answer."""
        self.form = "concurrent" if form == "auto" and source.facts.engine == "sglang" else form
        self.source_engine_id: str | None = None
        self.destination_engine_id: str | None = None
        self._source = source
        self._destination = destination
        self._source_bootstrap = URL(source.url).with_port(source_port)
        self._destination_bootstrap = URL(destination.url).with_port(destination_port)

    async def carry(self, prompt: list[int]) -> HandoffLegs:
        if self.form == "concurrent":
            return await self._side_by_side(prompt)
        if self.form == "transfer-id":
            await self._find_engine_ids()
        hold: dict[str, object] = {"do_remote_decode": True, "do_remote_prefill": False}
        if self.form != "relayed":
            hold["transfer_id"] = uuid.uuid4().hex
        prefill = await self._source.send(self._source.prepare(prompt, 1, stream=False, kv_transfer_params=hold))
        if prefill.error:
            return HandoffLegs(prefill, None)
        if self.form == "auto":
            self.form = "relayed" if prefill.kv_transfer_params else "transfer-id"
        if self.form == "relayed":
            params = prefill.kv_transfer_params or {}
            require(bool(params), f"{self._source.url} returns no kv_transfer_params to relay: has it a connector?")
            self.source_engine_id = params.get("remote_engine_id")
        else:
            await self._find_engine_ids()
            params = hold | {"do_remote_decode": False, "do_remote_prefill": True}
            params |= {"remote_engine_id": self.source_engine_id, "remote_bootstrap_addr": str(self._source_bootstrap)}
        pull = await self._destination.send(self._destination.prepare(prompt, 1, kv_transfer_params=params))
        return HandoffLegs(prefill, pull)

    async def _side_by_side(self, prompt: list[int]) -> HandoffLegs:
        """SGLang's legs run together. So the hand-off is timed the second time, when the source has it cached."""
        first = await self._both_legs(prompt)
        if first.error:
            return HandoffLegs(first, None)
        await self._destination.flush()
        return HandoffLegs(first, await self._both_legs(prompt))

    async def _both_legs(self, prompt: list[int]) -> Exchange:
        """Returns the destination's leg, or the one that failed."""
        room = {
            "bootstrap_host": self._source_bootstrap.host,
            "bootstrap_port": self._source_bootstrap.port,
            "bootstrap_room": random.getrandbits(62),
        }
        sides = (self._source, self._destination)
        bodies = [side.prepare(prompt, 1, stream=True, **room) for side in sides]
        legs = [asyncio.create_task(side.send(body)) for side, body in zip(sides, bodies, strict=True)]
        try:
            for ending in asyncio.as_completed(legs):
                # The other leg would wait minutes for this one.
                if (exchange := await ending).error:
                    return exchange
            return legs[1].result()
        finally:
            for leg in legs:
                leg.cancel()

    async def _find_engine_ids(self) -> None:
        if self.source_engine_id is not None:
            return
        self.source_engine_id = await _engine_id_of(self._source, self._source_bootstrap)
        require(
            self.source_engine_id is not None,
            f"{self._source_bootstrap}/query names no engine: give the source's bootstrap port with --src-bp",
        )
        self.destination_engine_id = await _engine_id_of(self._destination, self._destination_bootstrap)


async def _engine_id_of(target: Target, bootstrap: URL) -> str | None:
    if target.card.warmturn_engine_id:
        return target.card.warmturn_engine_id
    with suppress(UsageError):
        # vLLM's bootstrap port takes no key, and its number may be only our default.
        async with Client() as keyless:
            ranks = await get_if_served(keyless, f"{bootstrap}/query", dict[str, _BootstrapRank])
        return next((rank.engine_id for rank in (ranks or {}).values()), None)
    return None
