"""The forward pass on a GPU. A step of decodes alone is one replay of a CUDA graph."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from warmturn.engine.limits import EngineLimits
from warmturn.worker.model import far_attention
from warmturn.worker.model.decoder import Decoder
from warmturn.worker.model.device_batch import BatchUploader, DeviceBatch
from warmturn.worker.model.kernels import rotate_and_store
from warmturn.worker.model.layers import Attention, GatedDelta
from warmturn.worker.model.paged_attention import attend_tiles, decode_tiling, prefill_tiling
from warmturn.worker.model.state_kernels import recur
from warmturn.worker.runner import Work, blank_work

_GRAPH_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class CudaForward:
    def __init__(self, decoder: Decoder, pool: Tensor, limits: EngineLimits) -> None:
        shape = decoder.shape
        properties = torch.cuda.get_device_properties(pool.device)
        group = shape.num_attention_heads // shape.kv_heads
        head_bytes = shape.head_width * pool.element_size()
        self._decoder = decoder
        self._pool = pool
        self._limits = limits
        self._multiprocessors = properties.multi_processor_count
        self._decode_tiling = decode_tiling(group, head_bytes)
        self._prefill_tiling = prefill_tiling(group, head_bytes, properties.shared_memory_per_multiprocessor)
        self._has_far = far_attention.is_supported(pool)
        self._uploader = BatchUploader(
            limits, shape.max_position_embeddings, self._prefill_tiling.rows // group, self._has_far, pool.device
        )
        self._graph_sizes = _GRAPH_BATCH_SIZES[: bisect_left(_GRAPH_BATCH_SIZES, limits.max_running_requests) + 1]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        with torch.inference_mode():
            self._capture_graphs()

    def is_one_launch(self, batch: Sequence[Work]) -> bool:
        return len(batch) <= self._graph_sizes[-1] and all(len(work.token_ids) == 1 for work in batch)

    def __call__(self, batch: Sequence[Work], token_ids: Tensor | None = None) -> Tensor:
        with torch.cuda.device(self._pool.device):
            if not self.is_one_launch(batch):
                return self._forward(self._uploader.upload(batch))
            size = self._graph_sizes[bisect_left(self._graph_sizes, len(batch))]
            graph, logits = self._graphs[size]
            uploaded = self._uploader.upload(batch, padding_rows=size - len(batch))
            if token_ids is not None:
                uploaded.token_ids[: len(batch)] = token_ids
            graph.replay()
            return logits[: len(batch)]

    def _forward(self, batch: DeviceBatch) -> Tensor:
        self._batch = batch
        return self._decoder.logits(batch.token_ids, batch.last_rows, self)

    def recur(self, layer: GatedDelta, projected: Tensor) -> Tensor:
        return recur(self._decoder, layer, projected, self._batch.sequences, self._batch.tables, self._pool)

    def attend(self, layer: Attention, qkv: Tensor) -> Tensor:
        batch = self._batch
        shape = self._decoder.shape
        layer_pool = self._pool[:, :, layer.index]
        rotate_and_store(self._decoder, layer, qkv, batch.positions, batch.token_pages, self._pool)
        attended = qkv.new_empty(len(qkv), shape.num_attention_heads, shape.head_width)
        decodes = slice(batch.decode_rows)
        prefills = slice(batch.decode_rows, None)
        attend = partial(
            attend_tiles, layer_pool=layer_pool, tables=batch.tables, multiprocessors=self._multiprocessors
        )
        if len(batch.decode_tiles):
            attend(qkv[decodes], attended[decodes], tiles=batch.decode_tiles, tiling=self._decode_tiling)
        if len(batch.prefill_tiles):
            qkv = qkv[prefills]
            own = attended[prefills]
            log_sums = own.new_empty(own.shape[:2], dtype=torch.float32) if self._has_far else None
            for far in batch.far:
                assert log_sums is not None
                queries = qkv.unflatten(1, (-1, shape.head_width))[:, : shape.num_attention_heads]
                far_attention.attend_far(far, queries, own, log_sums, layer_pool)
            attend(qkv, own, tiles=batch.prefill_tiles, tiling=self._prefill_tiling, far_log_sums=log_sums)
        return attended.flatten(1)

    @torch.inference_mode()
    def warm_up_prefill(self) -> None:
        """Compile every kernel before a request has to wait for it. The pages written are all still free."""
        limits = self._limits
        context_tokens = min(limits.capacity_tokens, self._decoder.shape.max_position_embeddings)
        most_tokens = min(limits.max_step_tokens, context_tokens)
        # Over one segment, cuDNN meets each of its shapes.
        far_starts = range(far_attention.SEGMENT_TOKENS, 2 * far_attention.SEGMENT_TOKENS, most_tokens)
        if not self._has_far or most_tokens <= far_attention.PIECE_TOKENS // 2:
            far_starts = far_starts[:1]
        piece_tokens = min(far_attention.PIECE_TOKENS, most_tokens)
        # Each as its cached tokens and its new ones.
        shortest = (0, min(2, most_tokens))
        one_piece = (min(far_attention.SEGMENT_TOKENS, context_tokens - piece_tokens), piece_tokens)
        longest = {(min(start, context_tokens - most_tokens), most_tokens) for start in far_starts}
        for cached_tokens, tokens in (shortest, one_piece, *longest):
            self([blank_work(limits, tokens, cached_tokens=cached_tokens)])
            torch.cuda.synchronize(self._pool.device)

    def _capture_graphs(self) -> None:
        memory = torch.cuda.graph_pool_handle()
        # The largest first, so that the others fit in its memory.
        for size in reversed(self._graph_sizes):
            batch = self._uploader.upload([blank_work(self._limits, 1)], padding_rows=size - 1)
            # Kernels cannot be compiled during a capture.
            self._forward(batch)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=memory):
                logits = self._forward(batch)
            self._graphs[size] = graph, logits
