"""What SGLang says of its data-parallel ranks: their number at `/server_info`, and their loads at `/v1/loads`."""

from typing import Annotated

from msgspec import Meta, Struct

# Its gauges on `/metrics` change only now and then, and this is each rank's present state.
LOADS_PATH = "/v1/loads?include=core,disagg"
_TRANSFER_QUEUES = ("decode_prealloc_queue_reqs", "decode_transfer_queue_reqs")

_RankCount = Annotated[int, Meta(ge=1, le=4096)]


class RankCounts(Struct, kw_only=True):
    """The part of `/server_info` that counts them."""

    dp_size: _RankCount = 1
    # `--attn-dp-size`. Before 1.0, `--dp-size` became this with `--enable-dp-attention`, and the above 1.
    attn_dp_size: _RankCount | None = None

    @property
    def rank_count(self) -> int:
        return self.dp_size * (self.attn_dp_size or 1)


class RankLoad(Struct):
    # With those that wait for a transfer.
    num_waiting_reqs: int
    num_used_tokens: int
    max_total_num_tokens: int
    num_running_reqs: int = 0
    dp_rank: int | None = None
    disaggregation: dict[str, object] | None = None
    # Since its start. Older releases lack them.
    total_received_reqs: int | None = None
    total_received_tokens: int | None = None

    @property
    def transfer_queue_requests(self) -> int:
        queues = [(self.disaggregation or {}).get(name) for name in _TRANSFER_QUEUES]
        return sum(count for count in queues if isinstance(count, int))

    @property
    def waiting_requests(self) -> int:
        return max(0, self.num_waiting_reqs - self.transfer_queue_requests)


class RankLoads(Struct):
    loads: list[RankLoad]
    accelerator: str | None = None
