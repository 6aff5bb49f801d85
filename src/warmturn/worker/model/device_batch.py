"""A batch's integers, brought to the GPU in one copy and always to the same addresses."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warmturn.engine.core import EngineLimits
from warmturn.worker.model.paged_attention import TILE_FIELDS
from warmturn.worker.runner import Work

# Triton compiles a kernel anew for each alignment of its pointers.
_ALIGNMENT_INTS = 4


@dataclass(frozen=True)
class DeviceBatch:
    """Single tokens take the first rows, and longer chunks the rest."""

    token_ids: Tensor
    positions: Tensor
    token_pages: Tensor
    # In the order of the batch as it was given.
    last_rows: Tensor
    decode_tiles: Tensor
    # Their rows count from the first row after the decodes.
    prefill_tiles: Tensor
    # Last, since it alone varies in length between replays of one CUDA graph.
    tables: Tensor

    @property
    def decode_rows(self) -> int:
        return len(self.decode_tiles) // TILE_FIELDS


class BatchUploader:
    def __init__(self, limits: EngineLimits, max_model_len: int, tile_tokens: int, device: torch.device) -> None:
        self._block_tokens = limits.block_tokens
        self._tile_tokens = tile_tokens
        rows = limits.max_step_tokens + 2 * limits.max_running_requests
        table_ints = limits.max_running_requests * -(-max_model_len // limits.block_tokens)
        capacity = (4 + TILE_FIELDS) * rows + table_ints + 8 * _ALIGNMENT_INTS
        self._host = torch.zeros(capacity, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = torch.zeros(capacity, dtype=torch.int32, device=device)

    def upload(self, batch: Sequence[Work], padding_rows: int = 0) -> DeviceBatch:
        """The batch before must have finished. Padding rows are decodes of nothing, which write to no page."""
        tables = [work.pages[: -(-work.end_position // self._block_tokens)] for work in batch]
        table_starts = np.cumsum([0, *map(len, tables)]).tolist()
        decodes = [(work, table_starts[index], index) for index, work in enumerate(batch) if len(work.token_ids) == 1]
        prefills = [(work, table_starts[index], index) for index, work in enumerate(batch) if len(work.token_ids) > 1]

        last_rows = [0] * (len(batch) + padding_rows)
        single_tokens, decode_tiles = [], []
        for row, (work, table_start, index) in enumerate(decodes):
            position = work.first_position
            single_tokens.append((work.token_ids[0], position, work.pages[position // self._block_tokens]))
            decode_tiles.append((row, 1, position, table_start))
            last_rows[index] = row
        for row in range(len(decodes), len(decodes) + padding_rows):
            single_tokens.append((0, 0, -1))
            decode_tiles.append((row, 1, 0, 0))

        token_columns = [np.array(single_tokens, np.int32).reshape(-1, 3).T]
        prefill_tiles, first_row = [], 0
        for work, table_start, index in prefills:
            count, positions = len(work.token_ids), np.arange(work.first_position, work.end_position)
            token_columns.append(np.stack([work.token_ids, positions, work.pages[positions // self._block_tokens]]))
            prefill_tiles += [
                (
                    first_row + offset,
                    min(self._tile_tokens, count - offset),
                    work.first_position + offset,
                    table_start,
                )
                for offset in range(0, count, self._tile_tokens)
            ]
            first_row += count
            last_rows[index] = len(decode_tiles) + first_row - 1

        sections = [
            *np.concatenate(token_columns, axis=1),
            last_rows,
            decode_tiles,
            prefill_tiles,
            np.concatenate(tables),
        ]
        host, views, end = self._host.numpy(), [], 0
        for section in sections:
            values = np.asarray(section, np.int32).ravel()
            start = -(-end // _ALIGNMENT_INTS) * _ALIGNMENT_INTS
            end = start + len(values)
            host[start:end] = values
            views.append(self._device[start:end])
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        return DeviceBatch(*views)
