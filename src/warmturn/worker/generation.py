"""One request on the worker's side of the engine: its tokens, its text, and its way to the client."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

import numpy as np

from warmturn.engine.eviction import Retention
from warmturn.engine.request import Request
from warmturn.engine.work import Chunk
from warmturn.wire.errors import ApiError
from warmturn.wire.kv import LegReport, SessionTurn
from warmturn.wire.transfer import Address
from warmturn.worker.block_keys import BlockHasher
from warmturn.worker.detokenizer import Detokenizer
from warmturn.worker.markers import MarkerScanner
from warmturn.worker.runner import History, Sampled, SamplingRule, TokenIds, Work
from warmturn.worker.tokenizer import Tokenizer


@dataclass(frozen=True)
class PullOrder:
    source: Address
    hold_id: str | None = None
    drop: SessionTurn | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A checked request, whichever API it came through."""

    prompt_ids: TokenIds
    max_tokens: int
    min_tokens: int = 0
    sampling: SamplingRule = field(default_factory=SamplingRule)
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    banned_first_ids: tuple[int, ...] = ()
    skip_special_tokens: bool = True
    cache_salt: str = ""
    priority: int = 0
    session: SessionTurn | None = None
    hold_id: str | None = None
    retention: Retention = field(default_factory=Retention)
    retires: tuple[SessionTurn, ...] = ()
    pull: PullOrder | None = None
    # Why there is no pull, although the request named a source.
    pull_error: str | None = None


@dataclass(frozen=True)
class Ending:
    # `stop` or `length`, and for the first the string or token id that matched.
    reason: str
    matched: str | int | None
    leg: LegReport


@dataclass
class Delta:
    """What has been generated since the client last looked."""

    text: str = ""
    tokens: list[Sampled] = field(default_factory=list)
    ending: Ending | None = None


class Generation:
    def __init__(self, job: Job, hasher: BlockHasher, tokenizer: Tokenizer) -> None:
        self.job = job
        self.request = Request(
            keys=hasher.chain(job.prompt_ids, job.cache_salt, job.session.session_id if job.session else None),
            prompt_tokens=len(job.prompt_ids),
            max_output_tokens=job.max_tokens,
            session=job.session,
            priority=job.priority,
            wants_pull=job.pull is not None,
            hold_id=job.hold_id,
            retention=job.retention,
            retires=job.retires,
        )
        self.pulled_bytes = 0
        # The leg's `pull_s` also has the time of reads from this worker's own tiers.
        self.pull_duration_s = 0.0
        self.overrun_at_arrival_s = 0.0
        self.transport: str | None = None
        self.pull_error = job.pull_error
        self.matched_stop: str | int | None = None
        self._hasher = hasher
        self._token_ids = np.concatenate([job.prompt_ids, np.empty(job.max_tokens, np.int32)])
        self._known_tokens = len(job.prompt_ids)
        self._detokenizer = Detokenizer(tokenizer, job.skip_special_tokens, int(job.prompt_ids[-1]))
        self._stop_scanner = MarkerScanner(job.stop_strings)
        self._unread = Delta()
        self._failure: ApiError | None = None
        self._changed = asyncio.Event()

    def work(self, chunk: Chunk, repeats: int, follows: bool) -> Work:
        sampling = self._next_rule() if chunk.samples else None
        token_ids = self._token_ids[chunk.first_token : chunk.first_token + chunk.token_count]
        return Work(
            token_ids=token_ids,
            first_position=chunk.first_token,
            pages=self.request.pages,
            sampling=sampling,
            state=chunk.state,
            repeats=repeats,
            follows=follows,
        )

    def _next_rule(self) -> SamplingRule:
        job = self.job
        rule = self.job.sampling
        if self.request.output_tokens < job.min_tokens and job.stop_ids:
            rule = replace(rule, banned_ids=(*rule.banned_ids, *job.stop_ids))
        if self.request.output_tokens == 0 and job.banned_first_ids:
            rule = replace(rule, banned_ids=(*rule.banned_ids, *job.banned_first_ids))
        if rule.has_penalty:
            rule = replace(rule, history=History(self._token_ids[: self._known_tokens], len(job.prompt_ids)))
        return rule

    def accept(self, sampled: Sampled) -> None:
        """Take the next token. One that a step running ahead chose after a stop is left out."""
        if self.matched_stop is not None:
            return
        request = self.request
        self._token_ids[self._known_tokens] = sampled.token_id
        self._known_tokens += 1
        request.keys = self._hasher.extend(request.keys, self._token_ids[: self._known_tokens], self.job.cache_salt)
        self._unread.tokens.append(sampled)
        if sampled.token_id in self.job.stop_ids:
            self.matched_stop = sampled.token_id
        elif self._known_tokens - request.prompt_tokens <= self.job.min_tokens:
            self._unread.text += self._detokenizer.push(sampled.token_id)
        else:
            self._unread.text += self._stop_scanner.push(self._detokenizer.push(sampled.token_id))
            self.matched_stop = self._stop_scanner.found
        self._changed.set()

    def finish(self, leg: LegReport) -> None:
        request = self.request
        job = self.job
        if self._stop_scanner.found is None:
            self._unread.text += self._stop_scanner.held + self._detokenizer.flush()
        self._unread.ending = Ending("length" if self.matched_stop is None else "stop", self.matched_stop, leg)
        if job.session:
            known_ids = self._token_ids[: request.known_tokens]
            self._hasher.remember(known_ids, request.keys, job.cache_salt, job.session.session_id)
        self._changed.set()

    def fail(self, failure: ApiError) -> None:
        self._failure = failure
        self._changed.set()

    async def deltas(self) -> AsyncIterator[Delta]:
        """A slow reader gets fewer, larger deltas, and never holds the engine up."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._failure:
                raise self._failure
            delta = self._unread
            self._unread = Delta()
            yield delta
            if delta.ending:
                return
