"""A batch's integers, brought to the GPU in one copy and always to the same addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from warmturn.engine.limits import EngineLimits
from warmturn.engine.pages import PageIds
from warmturn.worker.model.far_attention import PIECE_TOKENS, Far, far_tokens
from warmturn.worker.model.paged_attention import TILE_FIELDS
from warmturn.worker.model.state_kernels import SEQUENCE_FIELDS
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
    # For recurrent layers, in the order of the batch as it was given.
    sequences: Tensor
    # Last, since it alone varies in length between replays of one CUDA graph.
    tables: Tensor
    # Their rows count as the prefill tiles' do.
    far: Sequence[Far]

    @property
    def decode_rows(self) -> int:
        return len(self.decode_tiles) // TILE_FIELDS


class BatchUploader:
    def __init__(
        self, limits: EngineLimits, max_model_len: int, tile_tokens: int, has_far: bool, device: torch.device
    ) -> None:
        self._has_far = has_far
        self._block_tokens = limits.block_tokens
        self._tile_tokens = tile_tokens
        rows = limits.max_step_tokens + 2 * limits.max_running_requests
        table_ints = limits.max_running_requests * -(-max_model_len // limits.block_tokens)
        self._has_state = bool(limits.state_pages)
        if self._has_state:
            # Each sequence reads a state, and no page is written twice. A stop takes two more for each state.
            table_ints += limits.max_running_requests * limits.state_pages + 3 * limits.page_count
        # A row has a token id, a position, a page and perhaps a last row. Each of eight sections is aligned.
        capacity = (4 + TILE_FIELDS + SEQUENCE_FIELDS) * rows + table_ints + 8 * _ALIGNMENT_INTS
        self._host = torch.zeros(capacity, dtype=torch.int32, pin_memory=True)
        self._device = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._copied = torch.cuda.Event()

    def upload(self, batch: Sequence[Work], padding_rows: int = 0) -> DeviceBatch:
        """Padding rows are decodes of nothing, which write to no page."""
        tables = [work.pages[: -(-work.end_position // self._block_tokens)] for work in batch]
        table_starts = np.cumsum([0, *map(len, tables)]).tolist()
        decodes = [(work, table_starts[index], index) for index, work in enumerate(batch) if len(work.token_ids) == 1]
        prefills = [(work, table_starts[index], index) for index, work in enumerate(batch) if len(work.token_ids) > 1]

        last_rows = [0] * (len(batch) + padding_rows)
        single_tokens = []
        decode_tiles = []
        for row, (work, table_start, index) in enumerate(decodes):
            position = work.first_position
            single_tokens.append((work.token_ids[0], position, work.pages[position // self._block_tokens]))
            decode_tiles.append((row, 1, position, table_start, 0))
            last_rows[index] = row
        for row in range(len(decodes), len(decodes) + padding_rows):
            single_tokens.append((0, 0, -1))
            decode_tiles.append((row, 1, 0, 0, 0))

        token_columns = [np.array(single_tokens, np.int32).reshape(-1, 3).T]
        prefill_tiles = []
        far = []
        first_row = 0
        for work, table_start, index in prefills:
            count = len(work.token_ids)
            positions = np.arange(work.first_position, work.end_position)
            token_columns.append(np.stack([work.token_ids, positions, work.pages[positions // self._block_tokens]]))
            far_keys = []
            for piece in _cut(range(count), PIECE_TOKENS):
                far_keys.append(far_tokens(work.first_position + piece.start, len(piece)) if self._has_far else 0)
                prefill_tiles += [
                    (first_row + tile.start, len(tile), work.first_position + tile.start, table_start, far_keys[-1])
                    for tile in _cut(piece, self._tile_tokens)
                ]
            if any(far_keys):
                table = slice(table_start, table_start + max(far_keys) // self._block_tokens)
                far.append((slice(first_row, first_row + count), far_keys, table))
            first_row += count
            last_rows[index] = len(decode_tiles) + first_row - 1

        sequence_count = len(last_rows) if self._has_state else 0
        sequences = np.zeros((sequence_count, SEQUENCE_FIELDS), np.int32)
        # Padding rows keep a count of no stops, and read no state.
        sequences[:, 1] = -1
        if self._has_state:
            sequences[: len(batch)] = _describe_states(batch, last_rows, tables)

        token_ids, positions, token_pages = np.concatenate(token_columns, axis=1)
        on_device = self._copy_to_device(
            {
                "token_ids": token_ids,
                "positions": positions,
                "token_pages": token_pages,
                "last_rows": last_rows,
                "decode_tiles": decode_tiles,
                "prefill_tiles": prefill_tiles,
                "sequences": sequences,
                "tables": np.concatenate(tables),
            }
        )
        return DeviceBatch(**on_device, far=[Far(rows, keys, on_device["tables"][table]) for rows, keys, table in far])

    def _copy_to_device(self, sections: Mapping[str, ArrayLike]) -> dict[str, Tensor]:
        """The sections lie in the order given."""
        # The last batch's copy may still be reading the pinned buffer.
        self._copied.synchronize()
        host = self._host.numpy()
        views = {}
        end = 0
        for name, section in sections.items():
            values = np.asarray(section, np.int32).ravel()
            start = -(-end // _ALIGNMENT_INTS) * _ALIGNMENT_INTS
            end = start + len(values)
            host[start:end] = values
            views[name] = self._device[start:end]
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        self._copied.record()
        return views


def _cut(tokens: range, size: int) -> list[range]:
    return [tokens[first : first + size] for first in range(0, len(tokens), size)]


def _describe_states(batch: Sequence[Work], last_rows: list[int], tables: list[PageIds]) -> list[tuple[int, ...]]:
    """As the state kernels read them. What the descriptions point to is added to `tables`."""
    described = list[tuple[int, ...]]()
    end = sum(map(len, tables))

    def place(integers: PageIds) -> int:
        nonlocal end
        tables.append(integers)
        end += len(integers)
        return end - len(integers)

    for work, last_row in zip(batch, last_rows, strict=False):
        assert work.state is not None
        kept = [*work.state.checkpoints, (work.end_position, work.state.after)]
        stops = [(position - work.first_position, place(pages)) for position, pages in kept]
        before = place(work.state.before) if len(work.state.before) else -1
        first_row = last_row + 1 - len(work.token_ids)
        stops_at = place(np.array(stops, np.int32).ravel())
        described.append((first_row, before, stops_at, len(stops)))
    return described
