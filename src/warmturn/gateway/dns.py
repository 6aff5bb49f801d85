"""Membership by DNS: each address of a URL's host is a server."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from yarl import URL

from warmturn.gateway.dialects.base import ServerAddress
from warmturn.gateway.expected_models import ExpectedModels
from warmturn.gateway.membership import Members

log = logging.getLogger(__name__)


class DnsSource:
    name = "DNS"

    def __init__(self, named: Sequence[ServerAddress], interval_s: float, expected: ExpectedModels) -> None:
        self._expected = expected
        self._interval_s = interval_s
        self._resolved: dict[ServerAddress, list[ServerAddress]] = {each: [] for each in named}
        self._unresolved: set[ServerAddress] = set()

    async def watch(self) -> AsyncIterator[Members]:
        while True:
            await asyncio.gather(*map(self._resolve, self._resolved))
            self._expected.has_unaddressed_server = not all(self._resolved.values())
            yield {address: True for addresses in self._resolved.values() for address in addresses}
            await asyncio.sleep(self._interval_s)

    async def _resolve(self, named: ServerAddress) -> None:
        """A name that does not resolve says more about the resolver than about the workers, and changes nothing."""
        url = URL(named.url)
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, url.host, url.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if named not in self._unresolved:
                log.warning("%s does not resolve: %s", url.host, error)
            self._unresolved.add(named)
            return
        self._unresolved.discard(named)
        # A host with addresses of both families is still one worker.
        first_family = found[0][0] if found else None
        hosts = sorted({str(address[0]) for family, *_, address in found if family == first_family})
        if hosts:
            self._resolved[named] = [replace(named, url=str(url.with_host(host))) for host in hosts]
