"""Options of a router in front of running workers."""

from dataclasses import dataclass
from typing import Literal

from warmturn.common.errors import require, require_ports
from warmturn.common.network import require_url


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    prefill_url: tuple[str, ...] = ()
    """A prefill worker. May repeat."""
    decode_url: tuple[str, ...] = ()
    """A decode worker. May repeat."""
    direct_url: tuple[str, ...] = ()
    """A worker that does both phases. May repeat."""
    engine: Literal["builtin", "timed"] | None = None
    """Refuse to start unless the workers are of this kind."""
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """The port to listen on."""

    def __post_init__(self) -> None:
        urls = [url.rstrip("/") for url in self.prefill_url + self.decode_url + self.direct_url]
        require(len(set(urls)) == len(urls), "a worker's URL is given twice")
        require_ports(self, "port")
        for url in urls:
            require_url(url)
