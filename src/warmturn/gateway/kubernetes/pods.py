"""The little that we read of a pod."""

from collections.abc import Iterable

import msgspec

from warmturn.common.network import url_of

ROLE_LABEL = "warmturn/role"
# An annotation, since a label's value cannot hold the slash in `Qwen/Qwen3-8B`.
MODEL_ANNOTATION = "warmturn/served-model-name"
# What a pod calls its container ports.
HTTP_PORT_NAME = "http"
BOOTSTRAP_PORT_NAME = "bootstrap"
HOST_TIER_PORT_NAME = "host-tier"


class _Metadata(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    uid: str
    creation_timestamp: str
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Port(msgspec.Struct, frozen=True, rename="camel"):
    container_port: int
    name: str = ""


class _Container(msgspec.Struct, frozen=True):
    ports: tuple[_Port, ...] = ()


class _Spec(msgspec.Struct, frozen=True):
    containers: tuple[_Container, ...]


class _Condition(msgspec.Struct, frozen=True):
    type: str
    status: str


class _Status(msgspec.Struct, frozen=True, rename={"address": "podIP"}):
    phase: str = ""
    address: str = ""
    conditions: tuple[_Condition, ...] = ()


class Pod(msgspec.Struct, frozen=True):
    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()

    @property
    def is_ready(self) -> bool:
        return _Condition("Ready", "True") in self.status.conditions

    @property
    def is_terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def has_address(self) -> bool:
        """One that has ended still shows its address, which may be another's by now."""
        return bool(self.status.address) and not self.has_ended

    @property
    def model(self) -> str | None:
        return self.metadata.annotations.get(MODEL_ANNOTATION) or None

    def port(self, name: str) -> int | None:
        return next((port.container_port for port in self._ports() if port.name == name), None)

    def url(self, scheme: str = "http") -> str | None:
        """At its port named `http`, or else at its only one."""
        ports = self._ports()
        port = ports[0].container_port if len(ports) == 1 else self.port(HTTP_PORT_NAME)
        return url_of(self.status.address, port, scheme) if port else None

    def _ports(self) -> list[_Port]:
        return [port for container in self.spec.containers for port in container.ports]


def holders(pods: Iterable[Pod]) -> list[Pod]:
    """Those that hold their address now. One that is stuck terminating may show the address of its successor."""
    addressed = [pod for pod in pods if pod.has_address]
    # Of the pods at one address, the last in this order wins.
    addressed.sort(key=lambda pod: (not pod.is_terminating, pod.is_ready, pod.metadata.creation_timestamp))
    # On their node's own network, pods differ only by their ports.
    by_place = {pod.url() or pod.metadata.uid: pod for pod in addressed}
    return sorted(by_place.values(), key=lambda pod: pod.metadata.name)
