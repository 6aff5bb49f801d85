"""Where a router gets every router's URL from."""

from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack

from warmturn.gateway.kubernetes.pods import holders
from warmturn.gateway.kubernetes.watcher import PodWatcher
from warmturn.gateway.settings import GatewaySettings, server_url


async def router_lists(settings: GatewaySettings, scheme: str, stack: AsyncExitStack) -> AsyncIterator[Collection[str]]:
    if settings.peer_selector is None:
        return _once({server_url(url) for url in settings.peer_url})
    watcher = await stack.enter_async_context(PodWatcher(settings.peer_selector, settings.namespace, "--peer-selector"))
    return _pod_urls(watcher, scheme)


async def _pod_urls(watcher: PodWatcher, scheme: str) -> AsyncIterator[Collection[str]]:
    """Also of pods that are terminating or not ready. Their turns still load the workers."""
    async for pods in watcher.changes():
        urls = (pod.url(scheme) for pod in holders(pods))
        yield set(filter(None, urls))


async def _once(urls: Collection[str]) -> AsyncIterator[Collection[str]]:
    yield urls
