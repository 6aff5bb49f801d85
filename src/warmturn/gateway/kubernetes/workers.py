"""Pods as a router's workers."""

import logging
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmturn.common.errors import UsageError, require
from warmturn.gateway.dialects.base import ServerAddress
from warmturn.gateway.expected_models import ExpectedModels
from warmturn.gateway.kubernetes.pods import (
    BOOTSTRAP_PORT_NAME,
    HOST_TIER_PORT_NAME,
    HTTP_PORT_NAME,
    ROLE_LABEL,
    Pod,
    holders,
)
from warmturn.gateway.kubernetes.watcher import PodWatcher
from warmturn.gateway.membership import Members
from warmturn.gateway.worker_registry import WorkerRegistry
from warmturn.routing.model import Role

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PodAddress(ServerAddress):
    pod: str
    # Another pod at the same address, even of the same name, is another server.
    uid: str


class PodSource:
    name = "Kubernetes"

    def __init__(self, watcher: PodWatcher, expected: ExpectedModels) -> None:
        self._expected = expected
        self._watcher = watcher
        self._faults: set[str] = set()

    async def watch(self) -> AsyncIterator[Members]:
        async for pods in self._watcher.changes():
            self._note_models([pod for pod in pods if not (pod.has_ended or pod.is_terminating)])
            yield self._members_among(holders(pods))

    def _note_models(self, pods: list[Pod]) -> None:
        self._expected.note_seen(pod.model for pod in pods if pod.model)
        self._expected.has_unaddressed_server = any(not (pod.has_address or pod.model) for pod in pods)

    def _members_among(self, pods: list[Pod]) -> Members:
        """A terminating pod is left out at once, so that it is drained while its engine is still up."""
        members: dict[ServerAddress, bool] = {}
        faults = set()
        for pod in (each for each in pods if not each.is_terminating):
            try:
                members[_address_of(pod)] = pod.is_ready
            except UsageError as error:
                faults.add(f"the pod {pod.metadata.name} is left out: {error}")
        for fault in sorted(faults - self._faults):
            log.warning("%s", fault)
        self._faults = faults
        return members


class PodMetrics(Collector):
    """The chart's preStop hook keeps a pod's engine up for as long as any router lists the pod here."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        pods = GaugeMetricFamily("warmturn_worker_pod", "1 until it is removed.", labels=["worker", "worker_pod"])
        for server in self._registry.servers.values():
            if isinstance(server.address, PodAddress):
                pods.add_metric([server.name, server.address.pod], 1)
        yield pods


def _address_of(pod: Pod) -> PodAddress:
    label = pod.metadata.labels.get(ROLE_LABEL, Role.DIRECT)
    require(label in list(Role), f"its label {ROLE_LABEL} is {label!r}, and not one of {', '.join(Role)}")
    role = Role(label)
    url = pod.url()
    if url is None:
        raise UsageError(f"it has no container port named {HTTP_PORT_NAME}")
    return PodAddress(
        role,
        url,
        bootstrap_port=pod.port(BOOTSTRAP_PORT_NAME) if role is Role.PREFILL else None,
        host_tier_port=pod.port(HOST_TIER_PORT_NAME) if role is Role.DIRECT else None,
        model=pod.model,
        pod=pod.metadata.name,
        uid=pod.metadata.uid,
    )
