"""The parts of a model, each by what it weighs, keeps and computes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# Engines keep a recurrent state's matrices in float32, and an index in 8 bits with a scale.
_STATE_ELEMENT_BYTES = 4
_INDEX_SCALE_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """A token's pass over the entries of one cache."""

    # Of one entry, over all its heads.
    elements: int
    kv_heads: int = 1
    # For one token and one entry.
    prefill_flops: int
    decode_flops: int
    entry_tokens: int = 1
    # A window's length, or how many an index selects.
    most_entries: int | None = None
    # `none` is another layer's cache.
    keeps: Literal["all", "window", "none"] = "all"
    # Every rank has all of it, and goes through all of it.
    is_index: bool = False

    def entry_bytes(self, element_bytes: int) -> int:
        return self.elements + _INDEX_SCALE_BYTES if self.is_index else self.elements * element_bytes

    def copies(self, tp_size: int) -> int:
        return max(1, tp_size // self.kv_heads)


@dataclass(frozen=True, kw_only=True)
class Mixer:
    """What carries a token's context: attention, or a recurrent state."""

    parameters: int
    heads: int
    lookups: tuple[Lookup, ...] = ()
    is_latent: bool = False
    matrix_elements: int = 0
    convolved_elements: int = 0

    def state_bytes(self, element_bytes: int) -> int:
        return self.matrix_elements * _STATE_ELEMENT_BYTES + self.convolved_elements * element_bytes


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
    # Looked up for each layer, beside the embedding.
    table_parameters: int
    layer_count: int
    mixers: tuple[Mixer, ...]
    mlps: tuple[Mlp, ...]

    @cached_property
    def lookups(self) -> list[Lookup]:
        return [lookup for mixer in self.mixers for lookup in mixer.lookups]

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
        return self.head_parameters * (1 if self.has_tied_embedding else 2) + self.table_parameters

    @cached_property
    def parameters(self) -> int:
        return self.mixer_parameters + self.common_mlp_parameters + self.expert_parameters + self.embedding_parameters

    @cached_property
    def has_state(self) -> bool:
        return any(not mixer.lookups for mixer in self.mixers)

    @cached_property
    def plain_kv_elements(self) -> int | None:
        """Of a token, if every layer keeps plain keys and values. Engines differ in what they keep of any other."""
        is_plain = all(each.keeps == "all" and each.most_entries is None for each in self.lookups)
        if not is_plain or self.has_state or any(mixer.is_latent for mixer in self.mixers):
            return None
        return sum(each.elements for each in self.lookups)

    def kv_bytes_per_token(self, element_bytes: int, tp_size: int = 1) -> int:
        """Over so many ranks, with what several of them each keep."""
        kept = [each for each in self.lookups if each.keeps == "all"]
        return round(sum(each.entry_bytes(element_bytes) * each.copies(tp_size) / each.entry_tokens for each in kept))

    def window_bytes(self, element_bytes: int, tp_size: int = 1) -> int:
        windows = [each for each in self.lookups if each.keeps == "window"]
        return sum(
            each.entry_bytes(element_bytes) * each.copies(tp_size) * (each.most_entries or 0) for each in windows
        )

    def state_bytes(self, element_bytes: int) -> int:
        return sum(mixer.state_bytes(element_bytes) for mixer in self.mixers)

    def why_not_split(self, tp_size: int) -> str | None:
        for mixer in self.mixers:
            kv_heads = mixer.lookups[0].kv_heads if mixer.lookups else mixer.heads
            if mixer.heads % tp_size or (kv_heads % tp_size and tp_size % kv_heads):
                return f"{mixer.heads} heads and {kv_heads} KV heads cannot be split among {tp_size} ranks"
        return None
