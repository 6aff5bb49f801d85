"""What is asked of a worker of any engine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.measure.client import Client
from warmturn.probes.facts import WorkerFacts
from warmturn.wire.bodies import Body
from warmturn.wire.info import ModelCard
from warmturn.wire.prometheus import MetricsPage


@dataclass(frozen=True, kw_only=True)
class WorkerDescription:
    facts: WorkerFacts
    versions: dict[str, str]
    dp_size: int = 1
    # What it was started with that no cost profile can describe.
    unmodelled: list[str] = field(default_factory=list)
    # The size of one rank's cache, to the nearest MiB.
    rank_cache_bytes: float | None = None


@dataclass(frozen=True)
class Traffic:
    requests_in_flight: int
    # Since the worker's start, as `Inspector.counted_tokens` counts them.
    prompt_tokens: int


class Inspector(ABC):
    # The ends of sentences that say how to mend a worker.
    to_report_hits: str
    to_cache_prefixes: str

    def __init__(self, client: Client, url: str, card: ModelCard) -> None:
        self._client = client
        self._url = url
        self._card = card

    @abstractmethod
    async def describe(self) -> WorkerDescription: ...

    @abstractmethod
    async def traffic(self) -> Traffic: ...

    def counted_tokens(self, prompt_tokens: int) -> int:
        """Returns what such a prompt adds to `Traffic.prompt_tokens`."""
        return prompt_tokens

    async def metrics(self) -> MetricsPage:
        return MetricsPage(await self._page("/metrics") or b"")

    async def _server_info(self, kind: type[Body]) -> Body:
        info = await self._document("/server_info", kind)
        if info is None:
            raise UsageError(f"{self._url} has no /server_info, so it is a router or a proxy: name the worker itself")
        return info

    async def _document(self, path: str, kind: type[Body]) -> Body | None:
        if (content := await self._page(path)) is None:
            return None
        try:
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = self._client.printable(str(error))
            raise UsageError(f"{self._url}{path} cannot be read: {cause}") from error

    async def _page(self, path: str) -> bytes | None:
        status, content = await self._client.control("GET", self._url + path)
        require(status != 401, f"{self._url}{path} answers 401: give the worker's key with --api-key")
        return content if status == 200 else None


def features_in_use(sizes: dict[str, int | None]) -> list[str]:
    return [feature for feature, size in sizes.items() if (size or 1) > 1]
