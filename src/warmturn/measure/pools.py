"""How full the answering workers are, sampled while a replay runs."""

import asyncio
import time

from msgspec import Struct
from msgspec.structs import asdict

from warmturn.common.errors import UsageError, require
from warmturn.measure.client import Client
from warmturn.measure.servers import Server, get_if_served, read_metrics
from warmturn.wire.info import ServerInfo
from warmturn.wire.kv import PageCounts, SessionList
from warmturn.wire.sglang import LOADS_PATH, RankLoads


class PoolState(Struct, frozen=True, kw_only=True):
    running_requests: int | None = None
    waiting_requests: int | None = None
    transfer_queue_requests: int | None = None
    # Pinned by requests and transfers. Cached pages that could be evicted do not count.
    used_share: float | None = None
    pages: PageCounts | None = None
    # Resident tokens by session.
    sessions: dict[str, int] | None = None
    error: str | None = None


class PoolSample(PoolState, frozen=True, kw_only=True):
    elapsed_s: float
    t_unix: float
    worker: str


class PoolPoller:
    def __init__(self, client: Client, server: Server, session_names: dict[str, str] | None) -> None:
        """`session_names` gives the trace's name for each routing key. None leaves sessions out."""
        require(
            server.lists_workers or not server.is_router,
            f"--pool-poll-interval-s needs the list at {server.url}/workers: "
            "give the router's --admin-key, or set WARMTURN_ADMIN_KEY",
        )
        self._client = client
        if server.model.warmturn:
            self._read = self._from_our_worker
        elif server.model.engine == "sglang":
            self._read = self._from_sglang
        else:
            self._read = self._from_vllm
        answering = [worker for worker in server.workers if worker.target_index is not None] or server.workers
        self._urls = {worker.name: worker.url for worker in answering} or {"server": server.url}
        self._session_names = session_names

    async def require_answers(self) -> None:
        for sample in await self.poll(0.0):
            require(sample.error is None, f"--pool-poll-interval-s cannot be honoured: {sample.error}")

    async def poll(self, elapsed_s: float) -> list[PoolSample]:
        t_unix = time.time()
        states = await asyncio.gather(*map(self._state, self._urls.values()))
        return [
            PoolSample(elapsed_s=elapsed_s, t_unix=t_unix, worker=worker, **asdict(state))
            for worker, state in zip(self._urls, states, strict=True)
        ]

    async def _state(self, url: str) -> PoolState:
        try:
            return await self._read(url)
        except UsageError as error:
            return PoolState(error=str(error))

    async def _from_our_worker(self, url: str) -> PoolState:
        info = await get_if_served(self._client, f"{url}/server_info", ServerInfo)
        if info is None:
            return PoolState(error=f"{url} does not describe its pool")
        names = self._session_names
        sessions = None
        if names is not None and (listed := await get_if_served(self._client, f"{url}/kv/sessions", SessionList)):
            sessions = {_named_in_trace(name, names): tokens for name, tokens in listed.resident_tokens.items()}
        return PoolState(
            running_requests=info.load.running_requests,
            waiting_requests=info.load.waiting_requests,
            transfer_queue_requests=info.load.transfer_queue_requests,
            used_share=info.pages.pinned / info.pages.total,
            pages=info.pages,
            sessions=sessions,
        )

    async def _from_sglang(self, url: str) -> PoolState:
        report = await get_if_served(self._client, url + LOADS_PATH, RankLoads)
        ranks = report.loads if report else []
        capacity_tokens = sum(rank.max_total_num_tokens for rank in ranks)
        if not capacity_tokens:
            return PoolState(error=f"{url} does not describe its load")
        return PoolState(
            running_requests=sum(rank.num_running_reqs for rank in ranks),
            waiting_requests=sum(rank.waiting_requests for rank in ranks),
            transfer_queue_requests=sum(rank.transfer_queue_requests for rank in ranks),
            used_share=sum(rank.num_used_tokens for rank in ranks) / capacity_tokens,
        )

    async def _from_vllm(self, url: str) -> PoolState:
        metrics = await read_metrics(self._client, url)
        shares = [sample.value for sample in metrics.samples("vllm:kv_cache_usage_perc")]
        if not shares:
            return PoolState(error=f"{url}/metrics has no KV usage of vLLM's")
        running = metrics.total("vllm:num_requests_running")
        waiting = metrics.total("vllm:num_requests_waiting")
        return PoolState(
            running_requests=None if running is None else int(running),
            waiting_requests=None if waiting is None else int(waiting),
            used_share=sum(shares) / len(shares),
        )


def _named_in_trace(conversation: str, session_names: dict[str, str]) -> str:
    """A session's later conversations keep the router's `#digest` after its name."""
    key, separator, digest = conversation.partition("#")
    return session_names.get(key, key) + separator + digest
