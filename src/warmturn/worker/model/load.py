"""Putting the PyTorch runner together."""

from concurrent.futures import Executor
from typing import Any

import msgspec
import torch
import transformers
import xxhash

from warmturn.common.errors import UsageError, require
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import types_of_kv_size
from warmturn.cost.estimate import Estimate, ServerConfig
from warmturn.engine.limits import EngineLimits
from warmturn.transfer.transports.base import Memory
from warmturn.transfer.transports.host import HostMemory
from warmturn.worker.generation_config import GenerationDefaults, read_generation_config
from warmturn.worker.model.checkpoint import CheckpointWeights, RandomWeights, Weights, fetch, parse_config
from warmturn.worker.model.cpu import CpuForward, CpuOperations
from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.placement import Placement, claim
from warmturn.worker.model.shape import ModelShape, shape_of
from warmturn.worker.model.tokenizer import CheckpointTokenizer
from warmturn.worker.model.torch_runner import TorchRunner
from warmturn.worker.page_layout import PageLayout
from warmturn.worker.runner import (
    LoadedModel,
    SamplingRule,
    blank_work,
    new_step_thread,
)
from warmturn.worker.settings import ModelSettings, WorkerSettings
from warmturn.worker.sizing import engine_limits
from warmturn.worker.tokenizer import ByteTokenizer, Tokenizer

_CPU_STEP_TOKENS = 256
_GPU_STEP_TOKENS = 8192
_CPU_CACHE_BYTES = 2 * 2**30
# The rest of a card is for activations, CUDA graphs and the driver.
_GPU_MEMORY_SHARE = 0.88
_GPU_RESERVE_BYTES = 2**30


def load_torch(model: ModelSettings, settings: WorkerSettings, engine_id: str) -> LoadedModel:
    placement = claim(model.device, settings.worker_index, settings.worker_count)
    on_gpu = placement.device.type == "cuda"
    usable, unusable = ("cuda-ipc", "shm") if on_gpu else ("shm", "cuda-ipc")
    require(
        model.transfer_backend != unusable,
        f"--transfer-backend {model.transfer_backend} is not for KV on {placement.device}: use {usable} or tcp",
    )
    dtype_name = placement.default_dtype if model.dtype == "auto" else model.dtype
    dtype: torch.dtype = getattr(torch, dtype_name)

    source = _ModelSource(model, placement.device, dtype)
    layout = source.shape.page_layout(dtype_name)
    step_thread = new_step_thread()
    try:
        if on_gpu:
            runner, memory, limits = _build_on_gpu(source, layout, placement, settings, step_thread)
        else:
            runner, memory, limits = _build_on_cpu(source, layout, settings)
    except torch.OutOfMemoryError as error:
        raise UsageError(f"{placement.name} ran out of memory: lower --kv-cache-bytes, or run fewer workers") from error
    # The first pass and the first draw pay for lazy initialisation.
    step_thread.submit(runner.run, [blank_work(limits, 1, SamplingRule(temperature=1.0))]).result()
    server = ServerConfig(types=types_of_kv_size(layout.element_bytes))
    estimate = Estimate.of(source.config.to_dict(), model.model_path, placement.hardware, server)
    return LoadedModel(
        engine_id=engine_id,
        runner=runner,
        layout=layout,
        memory=memory,
        tokenizer=source.tokenizer,
        vocab_size=source.shape.vocab_size,
        context_tokens=source.shape.max_position_embeddings,
        limits=limits,
        fingerprint=source.fingerprint(),
        estimated_step_times=estimate.step_times(),
        hardware_name=placement.hardware_name,
        placement=placement.name,
        versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
        defaults=source.defaults,
        step_thread=step_thread,
    )


class _ModelSource:
    def __init__(self, model: ModelSettings, device: torch.device, dtype: torch.dtype) -> None:
        raw_config = find_config(model.model_path) if model.random_weights else None
        if raw_config is None:
            folder = fetch(model.model_path, with_weights=not model.random_weights)
            raw_config = find_config(str(folder))
        assert raw_config is not None
        # Refuses a family or a dimension in our own words, before transformers parses it.
        shape_of(raw_config, model.model_path)
        self.settings = model
        self.dtype = dtype
        self.config = parse_config(raw_config, model.model_path)
        self.shape: ModelShape = shape_of(self.config.to_dict(), model.model_path)
        self.weights: Weights
        self.tokenizer: Tokenizer
        if model.random_weights:
            require(
                self.shape.vocab_size >= 256,
                f"{model.model_path}: the byte tokenizer needs a vocab_size of 256",
            )
            self.weights = RandomWeights(self.config.initializer_range, device, dtype)
            self.defaults = GenerationDefaults()
            self.tokenizer = ByteTokenizer()
        else:
            self.weights = CheckpointWeights(folder, device, dtype)
            self.defaults = read_generation_config(folder, self.shape.vocab_size)
            self.tokenizer = CheckpointTokenizer(folder, self.config, self.defaults)

    def fingerprint(self) -> bytes:
        config = self.config
        described: list[Any] = [self.shape, config.rope_parameters, config.rms_norm_eps, str(self.dtype)]
        described.append(getattr(config, "norm_topk_prob", None))
        return xxhash.xxh3_128_digest(self.weights.fingerprint() + msgspec.json.encode(described, order="sorted"))


def _build_on_cpu(
    source: _ModelSource, layout: PageLayout, settings: WorkerSettings
) -> tuple[TorchRunner, Memory, EngineLimits]:
    limits = engine_limits(layout, source.settings, settings, _CPU_CACHE_BYTES, _CPU_STEP_TOKENS)
    decoder = Decoder(source.config, source.shape, source.weights, CpuOperations())
    memory = HostMemory(layout.of_pool(limits.page_count))
    pool = torch.from_numpy(memory.regions[0]).view(source.dtype)
    return TorchRunner(CpuForward(decoder, pool, layout)), memory, limits


def _build_on_gpu(
    source: _ModelSource, layout: PageLayout, placement: Placement, settings: WorkerSettings, step_thread: Executor
) -> tuple[TorchRunner, Memory, EngineLimits]:
    # These import Triton, which a CPU build of PyTorch lacks.
    from warmturn.transfer.device.memory import DeviceMemory
    from warmturn.worker.model.cuda import CudaForward
    from warmturn.worker.model.kernels import CudaOperations

    for width in (layout.head_dim, source.shape.linear_key_head_dim, source.shape.linear_value_head_dim):
        require(
            width in (16, 32, 64, 128, 256),
            f"{source.settings.model_path} has heads of {width}; a GPU needs a power of two from 16 to 256",
        )
    decoder = Decoder(source.config, source.shape, source.weights, CudaOperations())
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    own_share_bytes = int(total_bytes * _GPU_MEMORY_SHARE / placement.tenants) - torch.cuda.memory_reserved()
    spare_bytes = min(own_share_bytes, int(free_bytes * _GPU_MEMORY_SHARE)) - _GPU_RESERVE_BYTES
    limits = engine_limits(layout, source.settings, settings, spare_bytes, _GPU_STEP_TOKENS)
    pool = torch.zeros(
        (limits.page_count, layout.kv_heads, layout.layers, 2, layout.block_tokens, layout.head_dim),
        dtype=source.dtype,
        device=placement.device,
    )
    forward = CudaForward(decoder, pool, limits)
    step_thread.submit(forward.warm_up_prefill).result()
    memory = DeviceMemory(layout.of_pool(limits.page_count), [pool])
    return TorchRunner(forward, forward.is_one_launch), memory, limits
