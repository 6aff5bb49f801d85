"""The pods that a selector matches, for as long as we run.

Each round lists them and then watches for a while. So a missed event, a dead connection and a restarted API server
are all mended in the same way, by the next round.
"""

import asyncio
import importlib.util
import logging
from collections.abc import AsyncIterator
from typing import Self

from warmturn.common.errors import UsageError, require
from warmturn.gateway.kubernetes.pods import Pod

log = logging.getLogger(__name__)

ROUND_S = 20
_LEAST_ROUND_S = 1.0


class PodWatcher:
    """Entering it raises a refusal of the first round. Any other failure is logged, and changes no pod."""

    def __init__(self, selector: str, namespace: str | None, flag: str = "--selector") -> None:
        require(
            importlib.util.find_spec("kubernetes_asyncio") is not None,
            f"{flag} needs a Kubernetes client: install warmturn with its `kubernetes` extra",
        )
        self._selector = selector
        self._namespace = namespace
        self._flag = flag
        self._pods: dict[str, Pod] = {}
        self._has_news = asyncio.Event()
        self._trouble: str | None = "it has not been asked yet"

    async def __aenter__(self) -> Self:
        self._first_round: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run())
        try:
            await self._first_round
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    async def changes(self) -> AsyncIterator[list[Pod]]:
        """For one reader. Every pod, ready or not, after each list and whenever one has changed."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            yield list(self._pods.values())

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            next_round_s = loop.time() + _LEAST_ROUND_S
            try:
                await self._round()
            except Exception as error:
                # Whatever went wrong, to stop here would leave stale pods for ever.
                self._note_failure(error)
            await asyncio.sleep(max(0.0, next_round_s - loop.time()))

    async def _round(self) -> None:
        from warmturn.gateway.kubernetes.api_server import connected

        async with connected(self._namespace, self._selector, self._flag) as server:
            listed, version = await server.list_pods()
            self._pods = {pod.metadata.uid: pod for pod in listed}
            self._has_news.set()
            async with server.watching(version, ROUND_S) as events:
                self._note_success(server.namespace)
                async for event in events:
                    pod = event.object
                    # A pod whose labels no longer match is deleted too, as far as a watch goes.
                    if event.type == "DELETED":
                        self._pods.pop(pod.metadata.uid, None)
                    else:
                        self._pods[pod.metadata.uid] = pod
                    self._has_news.set()

    def _note_success(self, namespace: str) -> None:
        if self._trouble:
            log.info(
                "following %r in the namespace %s: it matches %d pod(s)", self._selector, namespace, len(self._pods)
            )
        self._trouble = None
        if not self._first_round.done():
            self._first_round.set_result(None)

    def _note_failure(self, error: Exception) -> None:
        if not self._first_round.done() and isinstance(error, UsageError):
            self._first_round.set_exception(error)
            return
        trouble = str(error) or type(error).__name__
        if trouble != self._trouble:
            log.warning("keeping the pods that %r last matched, until Kubernetes answers: %s", self._selector, trouble)
        self._trouble = trouble
        if not self._first_round.done():
            self._first_round.set_result(None)
