"""Options of a router in front of running workers."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from warmturn.common.errors import given_or, require, require_not_negative, require_ports, require_positive
from warmturn.common.flags import naming_flag, refuse_given
from warmturn.common.network import LOOPBACK, checked_key, require_url
from warmturn.wire.kv import EngineName

USUAL_PORT = 8000
MAX_ROUTERS = 64
KEY_VARIABLES = {name: f"WARMTURN_{name.upper()}" for name in ("api_key", "admin_key", "metrics_key", "worker_api_key")}


def server_url(given: str) -> str:
    """People give the base URL that their OpenAI client uses."""
    return given.rstrip("/").removesuffix("/v1")


@dataclass(frozen=True, kw_only=True)
class ServingSettings:
    """What does not depend on the fleet."""

    model_alias: tuple[str, ...] = ()
    """Send requests for a name that no worker lists to this model, as in `claude-*=Qwen/Qwen3-8B`."""
    expect_model: tuple[str, ...] = ()
    """A model that gets a 503, and no other model's answer, while it has no worker. Give it for every model."""
    teams: Path | None = None
    """A TOML file that gives each team its keys, its share and a cache of its own. Read again when it changes."""
    tls_cert: Path | None = None
    """Serve HTTPS with this certificate chain."""
    tls_key: Path | None = None
    """The certificate's private key, unless that is in the same file."""
    worker_ca: Path | None = None
    """Trust these certificates for workers at https URLs, in place of the system's."""
    record: Path | None = None
    """Append served traffic to this trace: lengths, times and salted hashes, and no text."""
    health_interval_s: float = 5.0
    """The time between health checks of each worker, and before a failing one is probed."""
    health_timeout_s: float = 60.0
    """A worker that has passed no health check for this long is given up, with its requests."""
    max_attempts: int = 3
    """How many routes to try for one turn, before its first token."""
    max_concurrent_requests: int = 4096
    """How many requests are served at once."""
    max_queued_requests: int = 1024
    """How many more may wait for a place. The rest get a 429."""
    queue_timeout_s: float = 60.0
    """How long a request may wait for a place."""
    drain_timeout_s: float = 180.0
    """How long requests may go on after SIGTERM."""

    def __post_init__(self) -> None:
        require_positive(self, "health_interval_s", "health_timeout_s", "max_attempts", "max_concurrent_requests")
        require_not_negative(self, "max_queued_requests", "queue_timeout_s", "drain_timeout_s")
        require(self.tls_cert is not None or self.tls_key is None, "--tls-key needs --tls-cert")
        require(all(self.expect_model), "--expect-model takes a model's served name, such as Qwen/Qwen3-8B")
        for given, alias in zip(self.model_alias, self.aliases, strict=True):
            require(all(alias), f"--model-alias takes PATTERN=MODEL, such as 'claude-*=Qwen/Qwen3-8B', not {given!r}")

    @property
    def scheme(self) -> str:
        return "https" if self.tls_cert else "http"

    @property
    def aliases(self) -> list[tuple[str, str]]:
        return [(pattern, model) for pattern, _, model in (each.partition("=") for each in self.model_alias)]


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    prefill_url: tuple[str, ...] = ()
    """A running worker that only prefills."""
    decode_url: tuple[str, ...] = ()
    """A running worker that takes hand-offs from those."""
    direct_url: tuple[str, ...] = ()
    """A running worker that does both phases, such as a plain vLLM server."""
    bootstrap_port: tuple[int, ...] = ()
    """The prefill workers' bootstrap port: one for all, or one for each. On vLLM it selects Mooncake's hand-off. SGLang
    reports its own."""
    host_tier_port: tuple[int, ...] = ()
    """Where vLLM's direct workers serve their host tiers to each other: one for all, or one for each. Untested."""
    follow_dns: bool = False
    """Each address that a URL's host resolves to is a worker, and they join and leave as it changes."""
    selector: str | None = None
    """In Kubernetes: the pods with these labels are the workers, such as `app=vllm`. Needs the `kubernetes` extra."""
    namespace: str | None = None
    """The Kubernetes namespace of the pods. Defaults to the router's own, or to that of the kubeconfig's context."""
    peer_url: tuple[str, ...] = ()
    """Each of several routers of the same workers, this one included. They need the same --admin-key."""
    peer_selector: str | None = None
    """In Kubernetes, in place of --peer-url: the pods with these labels are the routers."""
    engine: EngineName | None = None
    """What the workers are. One that says otherwise is refused. Defaults to what each says that it is."""
    host: str | None = None
    """The address to listen on. Defaults to the fleet file's, or to 127.0.0.1."""
    port: int | None = None
    """The port to listen on. Defaults to the fleet file's, or to 8000."""

    def __post_init__(self) -> None:
        urls = [server_url(url) for url in self.prefill_url + self.decode_url + self.direct_url]
        require(
            len(set(urls)) == len(urls),
            "a worker's URL is given twice in --prefill-url, --decode-url and --direct-url: give it once",
        )
        require_ports(self, "port")
        self._check_selector()
        self._check_peers()
        _require_port_for_each(self.bootstrap_port, "--bootstrap-port", len(self.prefill_url), "prefill")
        _require_port_for_each(self.host_tier_port, "--host-tier-port", len(self.direct_url), "direct")
        for name in ("prefill_url", "decode_url", "direct_url", "peer_url"):
            for url in getattr(self, name):
                with naming_flag(name):
                    require_url(url)
        require(
            not self.follow_dns or all(url.startswith("http:") for url in urls),
            "--follow-dns reaches workers by address, without TLS: give http URLs",
        )

    def _check_selector(self) -> None:
        if self.namespace is not None:
            has_selector = self.selector is not None or self.peer_selector is not None
            require(has_selector, "--namespace needs --selector or --peer-selector")
            is_name = re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}", self.namespace) is not None
            require(is_name, f"--namespace takes a namespace's name, not {self.namespace!r}")
        if self.selector is not None:
            require(
                bool(self.selector.strip()), "--selector is empty, and would take every pod for a worker: give labels"
            )
            by_url = ("prefill_url", "decode_url", "direct_url", "follow_dns")
            refuse_given(self, by_url, "does not go with --selector: leave one of them out")

    def _check_peers(self) -> None:
        require(len(self.peer_url) <= MAX_ROUTERS, f"--peer-url may repeat {MAX_ROUTERS} times")
        if self.peer_selector is not None:
            require(
                bool(self.peer_selector.strip()),
                "--peer-selector is empty, and would take every pod for a router: give labels",
            )
            require(not self.peer_url, "--peer-selector takes the place of --peer-url: leave one of them out")

    @property
    def has_peers(self) -> bool:
        return bool(self.peer_url or self.peer_selector)

    @property
    def listen_at(self) -> tuple[str, int]:
        return self.host or LOOPBACK, given_or(self.port, USUAL_PORT)


def _require_port_for_each(ports: tuple[int, ...], flag: str, worker_count: int, role: str) -> None:
    if not ports:
        return
    is_right_count = worker_count > 0 and len(ports) in (1, worker_count)
    require(
        is_right_count and all(0 < port < 65536 for port in ports),
        f"{flag} takes one port for all {role} workers, or one for each --{role}-url",
    )


@dataclass(frozen=True, kw_only=True)
class Keys:
    """Apart from the other settings, which are written to logs and command lines."""

    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    metrics_key: str | None = field(default=None, repr=False)
    worker_api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in KEY_VARIABLES:
            object.__setattr__(self, name, checked_key(getattr(self, name), name))
        require(not self.api_key or self.api_key != self.admin_key, "--admin-key must differ from --api-key")
        require(not self.api_key or self.api_key != self.metrics_key, "--metrics-key must differ from --api-key")
