"""Listing and watching pods. The client finds the server and signs in, and we decode the few fields that we need."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from kubernetes_asyncio import client, config

from warmturn.common.errors import UsageError, require
from warmturn.gateway.kubernetes.pods import Pod

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PAGE_PODS = 250
_ANSWER_TIMEOUT_S = 5.0


class ApiServerUnavailable(Exception):
    """The API server gave no whole answer, and may give one later."""


class PodEvent(msgspec.Struct):
    type: str
    object: Pod


class _WatchLine(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    message: str


class _ListMetadata(msgspec.Struct, rename={"version": "resourceVersion", "rest": "continue"}):
    version: str
    rest: str = ""


class _PodList(msgspec.Struct):
    metadata: _ListMetadata
    items: list[Pod]


class ApiServer:
    def __init__(self, api: client.ApiClient, namespace: str, selector: str, flag: str) -> None:
        self.namespace = namespace
        self._core = client.CoreV1Api(api)
        self._url = api.configuration.host
        self._selector = selector
        self._flag = flag

    async def list_pods(self) -> tuple[list[Pod], str]:
        """With the version that a watch goes on from."""
        pods: list[Pod] = []
        rest = None
        while True:
            with self._blaming_the_server():
                async with (
                    asyncio.timeout(_ANSWER_TIMEOUT_S),
                    await self._get(limit=_PAGE_PODS, _continue=rest) as reply,
                ):
                    page = msgspec.json.decode(await reply.read(), type=_PodList)
            pods += page.items
            rest = page.metadata.rest
            if not rest:
                return pods, page.metadata.version

    @asynccontextmanager
    async def watching(self, version: str, duration_s: int) -> AsyncIterator[AsyncIterator[PodEvent]]:
        """The server ends it after that time. If it does not, the connection has died in silence."""
        with self._blaming_the_server():
            async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                reply = await self._get(watch=True, resource_version=version, timeout_seconds=duration_s)
            async with reply, asyncio.timeout(duration_s + _ANSWER_TIMEOUT_S):
                yield _events_in(reply)

    async def _get(self, **query: Any) -> aiohttp.ClientResponse:
        reply: Any = await self._core.list_namespaced_pod(
            self.namespace, label_selector=self._selector, _preload_content=False, **query
        )
        assert isinstance(reply, aiohttp.ClientResponse)
        if reply.status == 200:
            return reply
        async with reply:
            cause = _message_in(await reply.read()) or reply.reason
        require(reply.status != 400, f"{self._flag} {self._selector!r} is not a label selector: {cause}")
        require(reply.status != 401, f"the Kubernetes API server at {self._url} does not accept our credentials")
        require(reply.status != 403, f"{self._flag} needs a Role that may list and watch pods: {cause}")
        raise ApiServerUnavailable(f"{self._url} answers {reply.status}: {cause}")

    @contextmanager
    def _blaming_the_server(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientConnectorCertificateError as error:
            raise UsageError(f"the certificate of {self._url} is not trusted: {error.certificate_error}") from error
        except aiohttp.ClientConnectorError as error:
            raise ApiServerUnavailable(f"{self._url}: {error.os_error}") from error
        except aiohttp.ClientPayloadError as error:
            raise ApiServerUnavailable(f"{self._url}: it broke off") from error
        except (aiohttp.ClientError, HttpProcessingError, OSError, msgspec.DecodeError) as error:
            raise ApiServerUnavailable(f"{self._url}: {str(error) or 'it is silent'}") from error


@asynccontextmanager
async def connected(namespace: str | None, selector: str, flag: str) -> AsyncIterator[ApiServer]:
    """Credentials expire, so each connection reads them anew. `flag` is the one that gave the selector."""
    try:
        configuration = client.Configuration()
        own_namespace = await _sign_in(configuration)
        api = client.ApiClient(configuration)
    except UsageError:
        raise
    except Exception as error:
        # The client passes on whatever its YAML, TLS or plug-in raised. YAML's errors quote the file, with its keys.
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UsageError(f"{flag}: {_kubeconfig() or 'the service account'} cannot be used: {cause}") from error
    async with api:
        yield ApiServer(api, namespace or own_namespace, selector, flag)


async def _sign_in(configuration: client.Configuration) -> str:
    """Returns the namespace of our own pod, or of the kubeconfig's context."""
    kubeconfig = _kubeconfig()
    if kubeconfig is None:
        config.load_incluster_config(configuration)
        return _OWN_NAMESPACE.read_text().strip()  # noqa: ASYNC240
    _require_present(kubeconfig)
    loader = await config.load_kube_config(kubeconfig, client_configuration=configuration, persist_config=False)
    context: Any = loader.current_context
    return str(context["context"].get("namespace") or "default")


def _kubeconfig() -> str | None:
    """None in a pod, unless one is named."""
    usual = None if "KUBERNETES_SERVICE_HOST" in os.environ else "~/.kube/config"
    return os.environ.get("KUBECONFIG") or usual


def _require_present(kubeconfig: str) -> None:
    require(
        any(Path(path).expanduser().is_file() for path in kubeconfig.split(os.pathsep)),
        f"no cluster is named, since {kubeconfig} does not exist: run in a pod, or set KUBECONFIG",
    )


async def _events_in(reply: aiohttp.ClientResponse) -> AsyncIterator[PodEvent]:
    async for line in reply.content:
        event = msgspec.json.decode(line, type=_WatchLine)
        if event.type == "ERROR":
            # As when our version is too old. The next list mends that.
            return
        yield PodEvent(event.type, msgspec.json.decode(event.object, type=Pod))


def _message_in(body: bytes) -> str | None:
    try:
        return " ".join(msgspec.json.decode(body, type=_Failure).message.split())
    except msgspec.DecodeError:
        return None
