"""The parts of a model, each by what it weighs, keeps and computes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# Engines keep a recurrent state's matrices in float32, and an index in 8 bits with a scale.
_STATE_ELEMENT_BYTES = 4
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class CacheRead:
    """How one layer reads one cache for a new token. An entry is one token's KV, or several tokens' compressed."""

    # Of one entry, over all its heads.
    elements: int
    kv_heads: int = 1
    # For one new token and one entry.
    prefill_flops: int
    decode_flops: int
    tokens_per_entry: int = 1
    # A window's length, or how many an index selects. None is the whole context.
    max_entries: int | None = None
    # Which entries the layer stores. With `none` it reads another layer's.
    keeps: Literal["all", "window", "none"] = "all"
    # It is sparse attention's index. Every rank has all of it, and goes through all of it.
    is_index: bool = False

    @property
    def is_selected_by_index(self) -> bool:
        return self.max_entries is not None and self.keeps != "window"

    def entry_bytes(self, element_bytes: int, tp_size: int = 1) -> int:
        """On all ranks together. Those beyond the KV heads keep copies."""
        copies = max(1, tp_size // self.kv_heads)
        if self.is_index:
            return copies * (self.elements + _INDEX_SCALE_BYTES)
        return copies * self.elements * element_bytes


@dataclass(frozen=True, kw_only=True)
class Mixer:
    """The half of a layer that mixes tokens: attention, or a recurrence with a state of a fixed size."""

    parameters: int
    heads: int
    cache_reads: tuple[CacheRead, ...] = ()
    # It has MLA.
    is_latent: bool = False
    state_matrix_elements: int = 0
    conv_state_elements: int = 0

    @property
    def is_recurrent(self) -> bool:
        return not self.cache_reads

    def state_bytes(self, element_bytes: int) -> int:
        return self.state_matrix_elements * _STATE_ELEMENT_BYTES + self.conv_state_elements * element_bytes


@dataclass(frozen=True, kw_only=True)
class Mlp:
    # What every token goes through: a dense MLP, or a router and shared experts.
    common_parameters: int
    experts: int = 0
    experts_per_token: int = 0
    parameters_per_expert: int = 0
    input_width: int = 0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hidden_size: int
    vocab_size: int
    context_tokens: int
    has_tied_embedding: bool
    # Of per-layer embeddings, which are looked up and not multiplied.
    table_parameters: int
    layer_count: int
    mixers: tuple[Mixer, ...]
    mlps: tuple[Mlp, ...]

    @property
    def block_count(self) -> int:
        return len(self.mixers) + len(self.mlps)

    @cached_property
    def cache_reads(self) -> list[CacheRead]:
        return [read for mixer in self.mixers for read in mixer.cache_reads]

    @cached_property
    def mixer_parameters(self) -> int:
        return sum(mixer.parameters for mixer in self.mixers)

    @cached_property
    def common_mlp_parameters(self) -> int:
        return sum(mlp.common_parameters for mlp in self.mlps)

    @cached_property
    def expert_parameters(self) -> int:
        return sum(mlp.experts * mlp.parameters_per_expert for mlp in self.mlps)

    @cached_property
    def active_expert_parameters(self) -> int:
        return sum(mlp.experts_per_token * mlp.parameters_per_expert for mlp in self.mlps)

    @cached_property
    def routed_elements(self) -> int:
        """What one token sends to experts, over all layers."""
        return sum(mlp.experts_per_token * mlp.input_width for mlp in self.mlps)

    @cached_property
    def head_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @cached_property
    def embedding_parameters(self) -> int:
        """With the head's."""
        matrices = 1 if self.has_tied_embedding else 2
        return matrices * self.head_parameters + self.table_parameters

    @cached_property
    def parameters(self) -> int:
        return self.mixer_parameters + self.common_mlp_parameters + self.expert_parameters + self.embedding_parameters

    @cached_property
    def has_state(self) -> bool:
        return any(mixer.is_recurrent for mixer in self.mixers)

    @cached_property
    def plain_kv_elements(self) -> int | None:
        """Of a token, if every layer keeps plain keys and values. Engines differ in what they keep of any other."""
        is_plain = all(each.keeps == "all" and each.max_entries is None for each in self.cache_reads)
        if not is_plain or self.has_state or any(mixer.is_latent for mixer in self.mixers):
            return None
        return sum(each.elements for each in self.cache_reads)

    def kv_bytes_per_token(self, element_bytes: int, tp_size: int = 1) -> int:
        """On all ranks together."""
        kept = [each for each in self.cache_reads if each.keeps == "all"]
        return round(sum(each.entry_bytes(element_bytes, tp_size) / each.tokens_per_entry for each in kept))

    def window_bytes(self, element_bytes: int, tp_size: int = 1) -> int:
        windows = [each for each in self.cache_reads if each.keeps == "window"]
        return sum(each.entry_bytes(element_bytes, tp_size) * (each.max_entries or 0) for each in windows)

    def state_bytes(self, element_bytes: int) -> int:
        return sum(mixer.state_bytes(element_bytes) for mixer in self.mixers)

    def why_not_split(self, tp_size: int) -> str | None:
        for mixer in self.mixers:
            kv_heads = mixer.heads if mixer.is_recurrent else mixer.cache_reads[0].kv_heads
            can_split_or_copy_kv = kv_heads % tp_size == 0 or tp_size % kv_heads == 0
            if mixer.heads % tp_size or not can_split_or_copy_kv:
                return f"{mixer.heads} heads and {kv_heads} KV heads cannot be split among {tp_size} ranks"
        return None
