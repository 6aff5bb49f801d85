"""Options of the three probes. A size that is left out is chosen to fit the server."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from warmturn.common.errors import UsageError, flag_name, require, require_not_negative, require_ports, require_positive
from warmturn.common.flags import naming_flag
from warmturn.common.network import require_url, url_of

VARIANTS = ("different", "same", "append")

_MOST_TOKENS = 10**7
_MOST_REQUESTS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class TransferSettings:
    src_host: str | None = None
    """The worker that prefills, as the other one reaches it. With no host and no port at all, two built-in workers are
    started. Defaults to 127.0.0.1."""
    dst_host: str | None = None
    """The worker that pulls. Defaults to 127.0.0.1."""
    src_port: int | None = None
    """The source's port. Defaults to 8000."""
    dst_port: int | None = None
    """The destination's port. Defaults to 8001."""
    src_bp: int | None = None
    """The source's bootstrap port. Defaults to 8998."""
    dst_bp: int | None = None
    """The destination's bootstrap port, if it has one. Defaults to 8999."""
    form: Literal["auto", "relayed", "transfer-id", "concurrent"] = "auto"
    """The hand-off: relayed as with vLLM's NIXL, by transfer_id as with its Mooncake, or SGLang's concurrent legs."""
    sizes: str | None = None
    """Prompt lengths, with commas between. Defaults to those from 512 to 65536, doubling, that fit."""
    repeats: int = 5
    """How many hand-offs of each size."""
    skip_verify: bool = False
    """Send no plain request afterwards, for a destination that only decodes."""
    kv_bytes_per_token: int | None = None
    """For GB/s, where it follows neither from what the source reports nor from --model-path."""
    label: str = "intra-node"
    """What reports call this result."""
    out: Path | None = None
    """The JSON result. Its page goes beside it. Defaults to a new folder in outputs/probes."""

    def __post_init__(self) -> None:
        require_ports(self, "src_port", "dst_port", "src_bp", "dst_bp")
        require_positive(self, "repeats", "kv_bytes_per_token")
        require(
            self.repeats * len(parse_sizes(self, "sizes") or [1]) <= _MOST_REQUESTS,
            f"--repeats makes over {_MOST_REQUESTS} hand-offs: lower it",
        )
        if urls := self.urls():
            require(
                urls[0] != urls[1],
                "the source and the destination are the same server: give another --dst-host or --dst-port",
            )
            for name, url in zip(("src_host", "dst_host"), urls, strict=True):
                with naming_flag(name):
                    require_url(url)

    def urls(self) -> tuple[str, str] | None:
        if (self.src_host, self.dst_host, self.src_port, self.dst_port) == (None,) * 4:
            return None
        return (
            url_of(self.src_host or "127.0.0.1", self.src_port or 8000),
            url_of(self.dst_host or "127.0.0.1", self.dst_port or 8001),
        )


@dataclass(frozen=True, kw_only=True)
class InterferenceSettings:
    decode_endpoint: str | None = None
    """The server that takes the steady decodes. Defaults to built-in workers that are started for it."""
    prefill_endpoint: str | None = None
    """Another server, for the variant `different`."""
    model: str | None = None
    """The model name to ask for. Defaults to the first that the server lists."""
    out_dir: Path | None = None
    """The folder for the results. Defaults to a new folder in outputs/probes."""
    prefill_sizes: str | None = None
    """Injected prompt lengths, with commas between. Defaults to those of 2048,8192,16384,32768,65536 that fit."""
    variants: str | None = None
    """Where injections go: `different` (another worker), `same`, or `append` (the same, mostly cached).
    Defaults to different,same, or to `same` with one worker or one device."""
    append_tokens: int | None = None
    """The uncached part of an `append` injection. Defaults to 1024, or to half the smallest size."""
    decode_qps: float | None = None
    """Decode requests a second. Defaults to 4, or to what a built-in worker on a CPU sustains."""
    duration_s: float = 60.0
    """How long each variant runs at each size."""
    injections: int = 4
    """How many large prefills are injected in that time."""
    injection_interval_s: float = 12.0
    """The time from one injection to the next."""
    start_delay_s: float = 10.0
    """The time before the first injection."""
    decode_prompt_tokens: int | None = None
    """The prompt of each steady decode. Defaults to 256, or to fewer on a CPU."""
    decode_output_tokens: int | None = None
    """The answer of each steady decode. Defaults to 100, or to fewer on a CPU."""
    label: str = "default"
    """What reports call this result."""

    def __post_init__(self) -> None:
        require_positive(self, "append_tokens", "decode_qps", "duration_s", "injections", "injection_interval_s")
        require_positive(self, "decode_prompt_tokens", "decode_output_tokens")
        require_not_negative(self, "start_delay_s")
        require(
            self.decode_output_tokens != 1, "--decode-output-tokens must be 2 or more, to have a time between tokens"
        )
        require(
            self.start_delay_s + (self.injections - 1) * self.injection_interval_s < self.duration_s,
            "the last injection would come after --duration-s: lower --injections, their interval or --start-delay-s",
        )
        require(
            (self.decode_qps or 4) * self.duration_s + self.injections <= _MOST_REQUESTS,
            f"a cell is over the limit of {_MOST_REQUESTS} requests: lower --decode-qps or --duration-s",
        )
        require(bool(self.decode_endpoint or not self.prefill_endpoint), "--prefill-endpoint needs --decode-endpoint")
        require(bool(self.decode_endpoint or not self.model), "--model needs --decode-endpoint; use --model-path")
        require(
            "append" in self.variant_names() or not self.append_tokens, "--append-tokens needs `append` in --variants"
        )
        parse_sizes(self, "prefill_sizes")
        for name in ("decode_endpoint", "prefill_endpoint"):
            if url := getattr(self, name):
                with naming_flag(name):
                    require_url(url)

    def on_one_device(self) -> "InterferenceSettings":
        """Workers that take turns on one device slow each other, which `different` is there to rule out."""
        require(
            self.variants is None,
            "the variant `different` needs a device for each worker, and there is only one: give --variants same",
        )
        return replace(self, variants="same")

    def variant_names(self) -> list[str]:
        has_two = self.prefill_endpoint is not None or self.decode_endpoint is None
        if self.variants is None:
            return ["different", "same"] if has_two else ["same"]
        names = list(dict.fromkeys(self.variants.lower().replace(",", " ").split()))
        require(bool(names) and set(names) <= set(VARIANTS), f"--variants takes {', '.join(VARIANTS)}")
        require(has_two or "different" not in names, "the variant `different` needs --prefill-endpoint")
        return names


@dataclass(frozen=True, kw_only=True)
class EvictionSettings:
    base_url: str | None = None
    """The server. Its cache is flushed. Defaults to a built-in worker whose cache holds the long request and two thirds
    of the prefixes."""
    label: str = "default"
    """What reports call this result."""
    output: Path | None = None
    """The JSON result. Its page goes beside it. Defaults to a new folder in outputs/probes."""
    baseline: Path | None = None
    """An earlier result, with another label, to compare with."""
    warm_prefixes: int = 28
    """How many prompts to cache before the long request."""
    prefix_len: int = 400
    """The length of each cached prompt. A probe repeats all but its last 16 tokens."""
    pressure_len: int | None = None
    """The length of the long request. Defaults to 7000, or to what fits."""
    output_len: int = 1
    """The answer's length, for the cached prompts and the long request."""
    probe_output_len: int | None = None
    """The answer's length, for a probe. Defaults to --output-len."""
    probe_concurrency: int = 1
    """How many probes are in flight."""
    burst_target_index: int | None = None
    """Probe only this prefix, counted from 0 for the oldest, in place of each from the newest back."""
    burst_requests: int | None = None
    """How often that one prefix is probed. Defaults to 30."""

    def __post_init__(self) -> None:
        require_positive(self, "warm_prefixes", "prefix_len", "pressure_len", "output_len", "probe_output_len")
        require_positive(self, "probe_concurrency", "burst_requests")
        require(self.prefix_len >= 32, "--prefix-len must be 32 or more, to fill a block before its last 16 tokens")
        require(
            max(self.prefix_len, self.pressure_len or 0) <= _MOST_TOKENS,
            f"--prefix-len and --pressure-len must be at most {_MOST_TOKENS}",
        )
        require(
            self.warm_prefixes + (self.burst_requests or 0) <= _MOST_REQUESTS,
            "the probe has too many requests: lower --warm-prefixes or --burst-requests",
        )
        if self.burst_target_index is None:
            require(self.burst_requests is None, "--burst-requests needs --burst-target-index")
        else:
            require(
                0 <= self.burst_target_index < self.warm_prefixes,
                f"--burst-target-index must be from 0 to {self.warm_prefixes - 1}",
            )
        if self.base_url is not None:
            with naming_flag("base_url"):
                require_url(self.base_url)


def parse_sizes(settings: object, field: str) -> list[int] | None:
    text = getattr(settings, field)
    if text is None:
        return None
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 10 and 2 <= int(word) <= _MOST_TOKENS for word in words):
        raise UsageError(f"{flag_name(field)} takes lengths from 2 to {_MOST_TOKENS}, such as 512,2048, not {text!r}")
    return sorted(set(map(int, words)))
