"""The engine in real time.

Only the event loop's thread touches the engine. Forward passes run, or are waited for, on one other thread
and transfers on their own, so the loop keeps answering, offering pages and starting pulls during a step.
"""

import asyncio
import dataclasses
import logging
import socket
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from warmturn.engine.prefix_cache import CacheListener
from warmturn.engine.request import Phase, Request
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.work import Fetch, Step, TierMove
from warmturn.wire.errors import ApiError
from warmturn.wire.kv import Backend
from warmturn.worker.block_keys import BlockHasher
from warmturn.worker.exchange import KvExchange
from warmturn.worker.generation import Generation, Job
from warmturn.worker.overrun import OverrunMeter
from warmturn.worker.runner import LoadedModel, Sampled, Work
from warmturn.worker.taking import SessionTaker

log = logging.getLogger(__name__)

MAX_OPEN_REQUESTS = 8192
# How long a reader waits for the other leg of its hand-off to turn up at all.
_HOLDER_ARRIVAL_S = 30.0


@dataclasses.dataclass(frozen=True)
class _Running:
    step: Step
    generations: list[Generation]
    batch: list[Work]
    tokens: asyncio.Future[list[Sampled]]

    @property
    def sampling(self) -> list[Generation]:
        return [generation for generation, work in zip(self.generations, self.batch, strict=True) if work.sampling]

    async def accept_tokens(self) -> None:
        for generation, sampled in zip(self.sampling * self.step.repeats, await self.tokens, strict=True):
            generation.accept(sampled)


class Worker:
    def __init__(
        self,
        model: LoadedModel,
        kv_listener: socket.socket,
        kv_secret: str,
        transfer_backend: Backend,
        listener: CacheListener | None = None,
    ) -> None:
        self.model = model
        self.scheduler = Scheduler(model.limits, listener)
        self._loop = asyncio.get_running_loop()
        self._hasher = BlockHasher(model.fingerprint, model.limits.block_tokens)
        self._generations: dict[Request, Generation] = {}
        self.exchange = KvExchange(model, self.scheduler, kv_listener, kv_secret, transfer_backend, self.reschedule)
        self.taker = SessionTaker(self.scheduler, self.exchange, self.reschedule)
        self._pulls: set[asyncio.Task[None]] = set()
        self._moves: set[asyncio.Task[None]] = set()
        self._may_have_work = asyncio.Event()
        self._holders_changed = asyncio.Event()
        self._overrun = OverrunMeter(model.modelled_times)

    async def run(self) -> None:
        """Step for ever. A runner's failure ends the worker, since its pages may be half written."""
        try:
            while True:
                self.reschedule()
                self._may_have_work.clear()
                if step := self.scheduler.schedule(time.monotonic(), self._most_repeats()):
                    await self._run_steps(step)
                else:
                    await self._wait_for_work()
                    self._overrun.note_idle_until(time.monotonic())
        finally:
            for generation in self._generations.values():
                generation.fail(ApiError("The worker has stopped", status=503))
            self.exchange.close()
            self.model.step_thread.shutdown(wait=False)

    @contextmanager
    def generate(self, job: Job) -> Iterator[Generation]:
        """Leaving the block early, as on a disconnect, aborts the request."""
        if len(self._generations) >= MAX_OPEN_REQUESTS:
            raise ApiError(f"This worker already has {MAX_OPEN_REQUESTS} requests open", status=429)
        generation = Generation(job, self._hasher, self.model.tokenizer)
        generation.overrun_at_arrival_s = self._overrun.total_s
        self.scheduler.submit(generation.request, time.monotonic())
        self._generations[generation.request] = generation
        self._announce_holder(job)
        self.reschedule()
        try:
            yield generation
        finally:
            del self._generations[generation.request]
            self.scheduler.abort(generation.request, time.monotonic())
            self._announce_holder(job)
            self.reschedule()

    def reschedule(self) -> None:
        """Act on a change in requests or in free pages."""
        for pull in self.scheduler.admit(time.monotonic()):
            self._start(self._pull(pull, self._generations[pull.request]), self._pulls)
        for move in self.scheduler.tiers.new_moves():
            self._start(self._move(move), self._moves)
        self._may_have_work.set()

    async def wait_for_moves(self) -> None:
        """Wait for the copies between tiers now running, such as the last turn's pages on their way to the host."""
        if self._moves:
            await asyncio.wait(self._moves)

    async def wait_for_hold(self, hold_id: str) -> None:
        """Return once the hold exists, or once its request has failed or is too late in coming."""
        seen = False
        deadline_s = time.monotonic() + _HOLDER_ARRIVAL_S
        with suppress(TimeoutError):
            while hold_id not in self.scheduler.tiers.holds:
                in_progress = any(request.hold_id == hold_id for request in self._generations)
                if seen and not in_progress:
                    return
                seen = in_progress
                await asyncio.wait_for(self._holders_changed.wait(), None if seen else deadline_s - time.monotonic())

    def _most_repeats(self) -> int:
        """How many decode steps may be taken at once. With a stop to match it is one, since more could run past it."""
        jobs = (generation.job for generation in self._generations.values())
        is_single = self.model.max_repeats == 1 or any(job.stop_ids or job.stop_strings for job in jobs)
        return 1 if is_single else self.model.max_repeats

    def _start(self, copy: Coroutine[None, None, None], running: set[asyncio.Task[None]]) -> None:
        task = self._loop.create_task(copy)
        running.add(task)
        task.add_done_callback(running.discard)

    def _announce_holder(self, job: Job) -> None:
        if job.hold_id:
            self._holders_changed.set()
            self._holders_changed = asyncio.Event()

    async def _wait_for_work(self) -> None:
        deadline_s = self.scheduler.tiers.holds.next_deadline_s
        with suppress(TimeoutError):
            async with asyncio.timeout(None if deadline_s is None else deadline_s - time.monotonic()):
                await self._may_have_work.wait()

    async def _run_steps(self, step: Step) -> None:
        """While only decodes go on, each step begins before the last has ended, so that the device never waits."""
        running = self._begin(step, [self._generations[chunk.request] for chunk in step.chunks], follows=False)
        while following := self._follow(running):
            await running.accept_tokens()
            running = following
            self.reschedule()
        # A request that has already stopped ran one step too many, whose token must not count.
        chunks = [
            chunk if generation.matched_stop is None else dataclasses.replace(chunk, samples=False)
            for generation, chunk in zip(running.generations, running.step.chunks, strict=True)
        ]
        await running.accept_tokens()
        now_s = time.monotonic()
        self._overrun.note_step_end(now_s)
        self.scheduler.complete(Step(chunks, running.step.repeats), now_s, running.step.repeats)
        for generation in running.sampling:
            request = generation.request
            if generation.matched_stop is not None:
                self.scheduler.stop(request, now_s)
            if request.phase is Phase.FINISHED:
                leg = request.report(now_s, generation.pulled_bytes if request.stats.pulled_tokens else 0)
                overrun_s = self._overrun.of_request(
                    generation.overrun_at_arrival_s, generation.pull_duration_s, generation.pulled_bytes
                )
                generation.finish(
                    replace(leg, transport=generation.transport, pull_error=generation.pull_error, overrun_s=overrun_s)
                )

    def _begin(self, step: Step, generations: list[Generation], follows: bool) -> _Running:
        chunks = zip(generations, step.chunks, strict=True)
        batch = [generation.work(chunk, step.repeats, follows) for generation, chunk in chunks]
        tokens = self._loop.run_in_executor(self.model.step_thread, self.model.runner.begin(batch))
        return _Running(step, generations, batch, tokens)

    def _follow(self, running: _Running) -> _Running | None:
        has_stop = any(generation.matched_stop is not None for generation in running.generations)
        if has_stop or not self.model.runner.can_be_followed(running.batch):
            return None
        step = self.scheduler.run_ahead(running.step, time.monotonic())
        return self._begin(step, running.generations, follows=True) if step else None

    async def _move(self, move: TierMove) -> None:
        has_succeeded = False
        try:
            await self.exchange.move(move)
            has_succeeded = True
        except Exception as error:
            log.warning("a copy between the tiers failed, so its tokens may be computed again: %s", error)
        self.scheduler.finish_move(move, time.monotonic(), has_succeeded)
        self.reschedule()

    async def _pull(self, pull: Fetch, generation: Generation) -> None:
        assert generation.job.pull is not None
        block_count = 0
        began_s = time.monotonic()
        try:
            pulled = await self.exchange.pull(generation.job.pull, pull)
        except Exception as error:
            # Whatever went wrong, the request must go on and its pages must come back.
            log.warning("a pull failed, so its tokens will be computed: %s", error)
            generation.pull_error = str(error)
        else:
            block_count = pulled.end_token // self.model.limits.block_tokens - pull.first_block
            generation.transport = pulled.transport
            generation.pulled_bytes = pulled.byte_count
        generation.pull_duration_s = time.monotonic() - began_s
        self.scheduler.finish_fetch(pull, block_count, time.monotonic())
        self.reschedule()
