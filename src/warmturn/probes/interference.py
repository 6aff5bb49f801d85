"""What a large prefill does to running decodes."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from warmturn.common.errors import require
from warmturn.common.files import line_writer, write_json
from warmturn.common.statistics import distribution
from warmturn.cost.steps import decode_seconds, prefill_seconds
from warmturn.probes.facts import first_difference
from warmturn.probes.results import InterferenceResult, InterferenceRow, Window
from warmturn.probes.settings import InterferenceSettings, parse_sizes
from warmturn.probes.target import Target, require_answer, unix_time

ROWS_FILE = "metrics.jsonl"
WINDOW_FILE = "run_window.json"

_USUAL_SIZES = (2048, 8192, 16384, 32768, 65536)
_USUAL_QPS = 4.0
_USUAL_PROMPT_TOKENS = 256
_USUAL_OUTPUT_TOKENS = 100
_USUAL_APPEND_TOKENS = 1024
# On a worker too slow for the usual load: how long a decode may take, and the share of time spent on their prompts.
_MOST_DECODE_S = 1.5
_MOST_PREFILL_SHARE = 0.1
_LEAST_TOKENS = 8
# An append must find this share of its context cached. Engines match whole blocks, of up to 128 tokens.
_LEAST_CACHED_SHARE = 0.75


class InterferenceProbe:
    def __init__(self, decoder: Target, prefiller: Target | None, settings: InterferenceSettings) -> None:
        self._decoder = decoder
        self._prefiller = prefiller or decoder
        # Each server once.
        self._targets = [decoder, prefiller] if prefiller else [decoder]
        self._windows: list[Window] = []
        self._sizes = parse_sizes(settings, "prefill_sizes") or decoder.fitting_sizes(_USUAL_SIZES, spare_tokens=1)
        self._qps, self._prompt_tokens, self._output_tokens = _decode_load(decoder, settings)
        self._append_tokens = settings.append_tokens or min(_USUAL_APPEND_TOKENS, self._sizes[0] // 2)
        self._settings = replace(
            settings,
            decode_endpoint=decoder.url,
            prefill_endpoint=prefiller.url if prefiller else None,
            variants=",".join(settings.variant_names()),
            prefill_sizes=",".join(map(str, self._sizes)),
            append_tokens=self._append_tokens if "append" in settings.variant_names() else None,
            decode_qps=self._qps,
            decode_prompt_tokens=self._prompt_tokens,
            decode_output_tokens=self._output_tokens,
            out_dir=None,
        )
        require(prefiller is None or prefiller.url != decoder.url, "--prefill-endpoint is the decode endpoint itself")
        difference = first_difference(decoder.facts, self._prefiller.facts, ())
        require(not difference, f"--decode-endpoint and --prefill-endpoint differ in their {difference}")
        require(self._append_tokens < self._sizes[0], "--append-tokens must be less than every size")
        decoder.require_fit(self._prompt_tokens + self._output_tokens, "--decode-prompt-tokens")
        for target in self._targets:
            target.require_fit(self._sizes[-1] + 1, "--prefill-sizes")
        self.step_count = len(self._sizes) * len(settings.variant_names())

    def cell_folders(self) -> list[Path]:
        return [_cell_folder(variant, size) for variant in self._settings.variant_names() for size in self._sizes]

    async def run(self, on_step: Callable[[bool], None], folder: Path) -> None:
        for target in self._targets:
            require_answer(await target.complete(target.prompt(self._prompt_tokens), 2), f"warming up {target.url}")
        if "append" in self._settings.variant_names():
            await self._decoder.require_reported_hits()
        for variant in self._settings.variant_names():
            for size in self._sizes:
                window = await self._run_cell(variant, size, folder / _cell_folder(variant, size))
                self._windows.append(window)
                on_step(window.error is not None)

    def result(self) -> InterferenceResult | None:
        if not self._windows:
            return None
        return InterferenceResult(
            model=self._decoder.card.id,
            servers=[target.describe() for target in self._targets],
            simulated=self._decoder.facts.engine == "timed",
            partial=len(self._windows) < self.step_count,
            failed=sum(window.error is not None for window in self._windows),
            label=self._settings.label,
            windows=self._windows,
        )

    async def _run_cell(self, variant: str, size: int, cell: Path) -> Window:
        settings = self._settings
        decoder = self._decoder
        injected = self._prefiller if variant == "different" else decoder
        context: list[int] = []
        if variant == "append":
            context = decoder.prompt(size - self._append_tokens)
            require_answer(await decoder.complete(context), "caching the context to append to")
        # Large bodies are made beforehand, or making them would stall the decodes that are being timed.
        injections = [
            injected.prepare(context + injected.prompt(size - len(context)), 1) for _ in range(settings.injections)
        ]
        rows: list[InterferenceRow] = []

        async def send(due_s: float, workload: str, index: int) -> None:
            if workload == "decode":
                target = decoder
                max_tokens = self._output_tokens
                request = decoder.prepare(decoder.prompt(self._prompt_tokens), max_tokens)
            else:
                target = injected
                max_tokens = 1
                request = injections[index]
            exchange = await target.send(request)
            row = InterferenceRow(
                request_id=f"{workload}-{index}",
                workload=workload,
                variant=variant,
                prefill_size=size,
                endpoint=target.url,
                input_length=request.prompt_tokens,
                max_tokens=max_tokens,
                t_dispatch_unix=unix_time(exchange.sent_s),
                t_finish_unix=unix_time(exchange.ended_s),
                ttft_s=exchange.ttft_s,
                tpot_s=exchange.tpot_s,
                longest_chunk_gap_s=exchange.longest_chunk_gap_s,
                latency_s=exchange.latency_s,
                lateness_s=max(0.0, exchange.sent_s - started_s - due_s),
                actual_output_tokens=exchange.output_tokens,
                cached_tokens=exchange.cached_tokens,
                error=exchange.error,
            )
            write_line(row)
            rows.append(row)

        schedule = self._schedule()
        with line_writer(cell / ROWS_FILE) as write_line:
            started_s = time.monotonic()
            async with asyncio.TaskGroup() as tasks:
                for due_s, workload, index in schedule:
                    await asyncio.sleep(started_s + due_s - time.monotonic())
                    tasks.create_task(send(due_s, workload, index))
        window = summarise_cell(rows, asdict(settings), unix_time(started_s), unix_time(time.monotonic()))
        for target in self._targets:
            await target.idle.verify()
        write_json(cell / WINDOW_FILE, window)
        return window

    def _schedule(self) -> list[tuple[float, str, int]]:
        """Returns a cell's requests in order: when each is due, its workload, and its index in that."""
        settings = self._settings
        schedule = []
        for index in range(math.ceil(settings.duration_s * self._qps)):
            schedule.append((index / self._qps, "decode", index))
        for index in range(settings.injections):
            schedule.append((settings.start_delay_s + index * settings.injection_interval_s, "prefill", index))
        return sorted(schedule)


def _cell_folder(variant: str, size: int) -> Path:
    return Path(variant, f"p{size}")


def summarise_cell(rows: list[InterferenceRow], settings: dict[str, Any], start_unix: float, end_unix: float) -> Window:
    injections = [row for row in rows if row.workload == "prefill" and row.error is None]
    decodes = [row for row in rows if row.workload == "decode" and row.error is None and row.tpot_s is not None]

    def overlaps(decode: InterferenceRow) -> bool:
        # One that only queued behind an injection has a late first token, and a TPOT that says nothing of it.
        first_token_unix = decode.t_dispatch_unix + (decode.ttft_s or 0)
        return any(
            injection.t_dispatch_unix < decode.t_finish_unix and first_token_unix < injection.t_finish_unix
            for injection in injections
        )

    overlapped = distribution(row.tpot_s for row in decodes if overlaps(row))
    clean = distribution(row.tpot_s for row in decodes if not overlaps(row))
    errors = [row.error for row in rows if row.error]
    error = None
    if errors:
        error = f"{len(errors)} of {len(rows)} requests failed: {errors[0]}"
    elif rows[0].variant == "append" and any(_recomputed_its_context(row, settings) for row in injections):
        error = "an injection did not find its context cached"
    elif not decodes:
        error = "no decode had timings: the server sent each answer in one piece"
    elif not overlapped:
        error = "no decode overlapped an injection: raise --decode-qps or --decode-output-tokens"
    elif not clean:
        error = "every decode overlapped an injection: raise --start-delay-s"
    return Window(
        variant=rows[0].variant,
        prefill_size=rows[0].prefill_size,
        t_start_unix=start_unix,
        t_end_unix=end_unix,
        settings=settings,
        requests=len(rows),
        failed=len(errors),
        error=error,
        interference_index=overlapped.mean / clean.mean if overlapped and clean else None,
        overlapped_tpot_s=overlapped,
        clean_tpot_s=clean,
        longest_chunk_gap_s=max((row.longest_chunk_gap_s or 0 for row in decodes), default=None),
        lateness_s=distribution(row.lateness_s for row in rows),
        injection_latency_s=distribution(row.latency_s for row in injections),
        injection_cached_tokens=distribution(row.cached_tokens for row in injections),
    )


def _recomputed_its_context(injection: InterferenceRow, settings: dict[str, Any]) -> bool:
    context_tokens: int = injection.input_length - settings["append_tokens"]
    return (injection.cached_tokens or 0) < _LEAST_CACHED_SHARE * context_tokens


def _decode_load(decoder: Target, settings: InterferenceSettings) -> tuple[float, int, int]:
    """Returns the decodes' requests a second, prompt tokens and output tokens. A slow worker gets less than usual."""
    qps = _USUAL_QPS
    prompt_tokens = _USUAL_PROMPT_TOKENS
    output_tokens = _USUAL_OUTPUT_TOKENS
    times = decoder.profile.estimated_step_times if decoder.profile else None
    if times and (step_s := decode_seconds(times, 1, 0)) * output_tokens > _MOST_DECODE_S:
        output_tokens = max(_LEAST_TOKENS, round(_MOST_DECODE_S / step_s))
        # Two at a time, so that one is always under way when an injection comes.
        qps = round(min(qps, 2 / (step_s * output_tokens)), 2)
        while prompt_tokens > _LEAST_TOKENS and qps * prefill_seconds(times, 0, prompt_tokens) > _MOST_PREFILL_SHARE:
            prompt_tokens //= 2
    return (
        settings.decode_qps or qps,
        settings.decode_prompt_tokens or prompt_tokens,
        settings.decode_output_tokens or output_tokens,
    )
