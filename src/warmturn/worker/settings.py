"""Options of a model, on any engine or in a simulation, and of a built-in worker."""

import importlib.util
import re
from dataclasses import dataclass
from typing import Literal

from warmturn.common.errors import require, require_ports, require_positive
from warmturn.common.flags import naming_flag, refuse_given
from warmturn.common.units import parse_bytes
from warmturn.wire.kv import Backend, EngineName, PrefillOrder

BLOCK_TOKENS = 16
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The transfer backends of the engines that do not have all of ours.
_BACKENDS = {"vllm": ("auto", "tcp", "cuda-ipc", "nixl", "mooncake"), "sglang": ("auto", "nixl", "mooncake")}


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What a fleet tells each of its workers alike."""

    engine: EngineName = "builtin"
    """What the workers run. `builtin` is our PyTorch worker. `timed` needs no PyTorch: it computes nothing, and takes
    as long as the cost model says."""
    model_path: str = DEFAULT_MODEL
    """A Hugging Face name or a folder."""
    served_model_name: str | None = None
    """The name that requests use. Defaults to the model path."""
    random_weights: bool = False
    """Build the model from its configuration alone, with a byte tokenizer. A bundled shape such as Qwen/Qwen3-8B then
    needs no download."""
    device: str = "auto"
    """Where the model runs: auto, cpu, cuda or cuda:N."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of weights and KV. `auto` is bfloat16, or float32 on a device without instructions for it."""
    kv_cache_bytes: str | None = None
    """Each worker's KV cache, such as 8GiB or 500MB. Defaults to 2GiB on a CPU, and to the spare memory on a GPU."""
    host_cache_bytes: str | None = None
    """A second tier of KV cache in host memory, for each worker. It holds a copy of the first, so make it several times
    larger. 0 is none."""
    transfer_backend: Backend | None = None
    """How KV moves. `auto` is shared memory or CUDA IPC within a machine, and TCP beyond it. Defaults to auto, or to
    nixl for vLLM's and SGLang's own connectors."""
    hardware: str | None = None
    """What timed workers and simulations model: a card such as h200 or b200, a data sheet, or a file from `calibrate`.
    In a live run it sets the TTFT target, on any engine. Defaults to h100."""
    link_gb_per_s: float | None = None
    """For timed workers and simulations, each worker's bandwidth to its peers. Defaults to the calibration's, or to 25,
    or to 3 over TCP."""
    speed_up: float | None = None
    """Timed workers run so many times faster. Replay at that --time-scale, with the targets divided by it. Defaults to
    1."""

    def __post_init__(self) -> None:
        require(
            bool(self.model_path.strip()),
            "--model-path is empty: give a Hugging Face name or a folder",
            field="model_path",
        )
        require(
            re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device) is not None,
            f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}",
            field="device",
        )
        with naming_flag("kv_cache_bytes"):
            has_cache = self.kv_cache_bytes is None or parse_bytes(self.kv_cache_bytes) > 0
        require(has_cache, "--kv-cache-bytes must be above 0", field="kv_cache_bytes")
        with naming_flag("host_cache_bytes"):
            has_host_tier = self.host_cache_bytes is not None and parse_bytes(self.host_cache_bytes) > 0
        if not has_host_tier:
            # So that 0 and leaving the flag out compare equal.
            object.__setattr__(self, "host_cache_bytes", None)
        require_positive(self, "link_gb_per_s", "speed_up")
        require(
            self.speed_up is None or self.engine == "timed",
            "--speed-up is for timed workers: give --engine timed",
            field="speed_up",
        )
        if backends := _BACKENDS.get(self.engine):
            require(
                self.transfer_backend in (None, *backends),
                f"--transfer-backend {self.transfer_backend} is not one of {self.engine}'s: give {', '.join(backends)}",
                field="transfer_backend",
            )
        require(
            self.is_ours or ":" not in self.device,
            f"--device cuda:N is for built-in workers: choose {self.engine}'s cards with the --*-gpu-ids flags",
            field="device",
        )
        if self.engine == "timed":
            require(
                self.device == "auto",
                "--device does not apply to timed workers, which compute nothing: leave it out",
                field="device",
            )
            require(
                not self.random_weights,
                "--random-weights does not apply to timed workers, which have none: leave it out",
                field="random_weights",
            )
            require(
                self.transfer_backend in (None, "auto"),
                "--transfer-backend does not apply to timed workers, which move no bytes: leave it out",
                field="transfer_backend",
            )

    @property
    def is_ours(self) -> bool:
        return self.engine in ("builtin", "timed")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    def require_launchable(self) -> None:
        if self.engine != "timed":
            reason = f"is for simulations and timed workers, not {self.engine}: leave it out"
            refuse_given(self, ["hardware", "link_gb_per_s"], reason)

    def require_installed(self) -> None:
        require(
            self.is_ours, f"this command starts only built-in workers: give --engine {self.engine} to `warmturn serve`"
        )
        require(
            self.engine == "timed" or all(map(importlib.util.find_spec, ("torch", "transformers"))),
            "the built-in worker needs PyTorch: install warmturn with its `worker` extra, or use --engine timed",
        )

    @property
    def host_bytes(self) -> int:
        return parse_bytes(self.host_cache_bytes) if self.host_cache_bytes else 0

    def cache_bytes(self, default: int) -> int:
        return default if self.kv_cache_bytes is None else parse_bytes(self.kv_cache_bytes)


@dataclass(frozen=True, kw_only=True)
class SimulatedModelSettings(ModelSettings):
    model_path: str = "auto"
    """A folder, a config.json or a bundled shape. `auto` is a calibration's model, or else Qwen3-Coder-30B-A3B on an
    h200."""


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 30000
    """The HTTP port."""
    bootstrap_port: int | None = None
    """A second HTTP port that serves only /query, where tools written for vLLM look for it."""
    kv_port: int = 0
    """The port that peers pull KV from. 0 takes a free one."""
    kv_events_port: int | None = None
    """Publish cache changes over ZeroMQ on this port. 0 takes a free one, which /server_info names."""
    max_step_tokens: int | None = None
    """The tokens in one forward pass. Longer prompts are computed in chunks. Defaults to 256 on a CPU, and to 8192 on a
    GPU."""
    prefill_order: PrefillOrder = "arrival"
    """Which prompt gets a step's tokens first. `shortest` is the one that has waited longest for its size."""
    max_running_requests: int = 128
    """How many requests run at once. The rest wait."""
    max_cache_tokens: int | None = None
    """Keep the KV cache to this many tokens, even where its bytes would hold more."""
    machine_share: str = "1/1"
    """K/N: this is worker K of N on the machine, and takes that share of its cores or GPUs."""

    def __post_init__(self) -> None:
        require_ports(self, "port", "bootstrap_port", "kv_port", "kv_events_port")
        require_positive(self, "max_step_tokens", "max_running_requests", "max_cache_tokens")
        share = re.fullmatch(r"(\d+)/(\d+)", self.machine_share)
        require(
            share is not None and 1 <= int(share[1]) <= int(share[2]),
            f"--machine-share must be K/N with K from 1 to N, not {self.machine_share!r}",
        )

    @property
    def worker_index(self) -> int:
        return int(self.machine_share.split("/")[0]) - 1

    @property
    def worker_count(self) -> int:
        return int(self.machine_share.split("/")[1])
