"""One worker's step times and cache size, from a model's parts and a device's rates.

`steps` turns the coefficients into seconds, and docs/planning.md works through an example.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from warmturn.common.errors import UsageError, require
from warmturn.common.units import format_bytes
from warmturn.cost.architecture.parts import Architecture, CacheRead
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.hardware import Hardware
from warmturn.cost.profile import CostProfile
from warmturn.cost.weights import Width, Widths, widths_of
from warmturn.wire.info import StepTimes

# The rest of a card is for activations and the driver.
USABLE_MEMORY_SHARE = 0.85
# The chance that a draft token is accepted, if those before it were. Three drafts then yield 2.95 tokens a step,
# where models' own draft heads yield 2.5 to 3.4.
DRAFT_ACCEPTANCE = 0.8
# For each element of a recurrent state: to decay it, write to it and read from it, twice over in a prefill's chunks.
_STATE_FLOPS = 12


class WeightsTooLargeError(UsageError):
    """A caller that knows which remedies are open raises it again with those."""

    def __init__(self, cause: str, remedy: str = "raise the TP size") -> None:
        super().__init__(cause, remedy)
        self.cause = cause

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """How an engine is told to run a model."""

    engine: str = "vllm"
    types: DataTypes = field(default_factory=DataTypes)
    # Each data-parallel rank has `tp_size` GPUs, and the experts are spread over all.
    tp_size: int = 1
    dp_size: int = 1
    has_expert_parallel: bool = False
    draft_tokens: int = 0
    # Of each card, for weights and cache.
    memory_share: float = USABLE_MEMORY_SHARE

    @property
    def gpu_count(self) -> int:
        return self.tp_size * self.dp_size


@dataclass(frozen=True)
class Estimate:
    model: Architecture
    widths: Widths
    hardware: Hardware
    server: ServerConfig

    @classmethod
    def of(cls, config: dict[str, Any], model_path: str, hardware: Hardware, server: ServerConfig) -> "Estimate":
        model = architecture_of(config, model_path)
        return cls(model, widths_of(model, config, server.types, model_path), hardware, server)

    def profile(self, model_path: str) -> CostProfile:
        self._check_parallelism(model_path)
        cache_bytes = self._room_for_cache(model_path)
        kv_bytes_per_token, kv_copies, state_bytes = self.cache_sizes()
        return CostProfile(
            model=model_path,
            hardware=self.hardware.name,
            origin=self.hardware.origin,
            tp_size=self.server.tp_size,
            step_times=self.step_times(),
            context_tokens=self.model.context_tokens,
            cache_bytes=cache_bytes,
            host_bytes_per_s=self.server.gpu_count * self.hardware.host_bytes_per_s,
            kv_bytes_per_token=kv_bytes_per_token,
            kv_copies=kv_copies,
            state_bytes=state_bytes,
        )

    def cache_sizes(self) -> tuple[int, int, int]:
        """A token's bytes of KV, how many copies of them the ranks keep, and the bytes of a sequence's state."""
        precision = self.server.types.precision
        token_bytes = self.model.kv_bytes_per_token(precision.kv)
        bytes_on_all_ranks = self.model.kv_bytes_per_token(precision.kv, self.server.tp_size)
        copies = round(bytes_on_all_ranks / token_bytes)
        # A window counts as state, since a cache hit needs all of it.
        window_bytes = self.model.window_bytes(precision.kv, self.server.tp_size)
        state_bytes = self.model.state_bytes(precision.activations) + window_bytes
        return round(token_bytes * self._draft_layer_factor), copies, state_bytes

    def step_times(self) -> StepTimes:
        server = self.server
        overheads = self.hardware.overheads
        window_tokens, window_reads = self._window_reads()
        context_reads = self._context_reads()
        per_token_s = self._shared_token_s()
        per_own_token_s = self._own_token_s()
        if server.dp_size == 1:
            # Every token is then every rank's own.
            per_token_s += per_own_token_s
            per_own_token_s = 0
        return StepTimes(
            fixed_s=self._fixed_s(),
            weights_s=self._read_layers_s() + self._read_head_s(),
            experts_s=self._read_experts_s(),
            expert_share=self.model.active_expert_parameters / max(1, self.model.expert_parameters),
            per_token_s=per_token_s,
            per_own_token_s=per_own_token_s,
            per_sequence_s=self._sequence_s() / server.dp_size,
            per_attended_pair_s=self._prefill_attention_s(context_reads),
            per_context_token_s=self._decode_attention_s(context_reads),
            window_tokens=window_tokens,
            per_window_pair_s=self._prefill_attention_s(window_reads),
            per_window_token_s=self._decode_attention_s(window_reads),
            dp_size=server.dp_size,
            draft_tokens=server.draft_tokens,
            tokens_per_step=sum(DRAFT_ACCEPTANCE**accepted for accepted in range(server.draft_tokens + 1)),
            drafting_s=server.draft_tokens * self._draft_pass_s(),
            least_prefill_s=self.model.block_count * overheads.prefill_block_s,
            request_s=overheads.request_s,
            per_prompt_token_s=overheads.prompt_token_s,
            echo_share=self.hardware.echo_share,
            per_admitted_token_s=overheads.admitted_token_s,
            has_async_scheduling=self.hardware.has_async_scheduling,
        )

    # Whether the model runs on these GPUs at all.

    def _check_parallelism(self, model_path: str) -> None:
        spreads_experts = self.server.has_expert_parallel or self.server.dp_size > 1
        require(
            self.model.expert_parameters > 0 or not spreads_experts,
            f"{model_path} has no experts to spread: for data parallelism, give it more workers",
        )
        if cause := self.model.why_not_split(self.server.tp_size):
            raise UsageError(f"{model_path}: {cause}")

    def _room_for_cache(self, model_path: str) -> int:
        server = self.server
        weight_bytes = self.widths.total_bytes(self.model, server.dp_size) * self._draft_layer_factor
        usable_bytes = server.gpu_count * self.hardware.memory_bytes * server.memory_share
        if weight_bytes >= usable_bytes:
            ranks = f" as {server.dp_size} data-parallel ranks" if server.dp_size > 1 else ""
            raise WeightsTooLargeError(
                f"{model_path} has {format_bytes(weight_bytes)} of weights{ranks}, "
                f"which do not fit on {server.gpu_count} {self.hardware.name}"
            )
        return int(usable_bytes - weight_bytes)

    # What a step takes, however few its tokens.

    def _fixed_s(self) -> float:
        model = self.model
        overheads = self.hardware.overheads
        return (
            overheads.block_s * model.block_count
            + overheads.latent_s * sum(mixer.is_latent for mixer in model.mixers)
            + overheads.index_s * sum(read.is_index for read in model.cache_reads)
            + overheads.recurrent_s * sum(mixer.is_recurrent for mixer in model.mixers)
            + overheads.experts_s * sum(mlp.experts > 0 for mlp in model.mlps)
            + overheads.quantised_s * self._quantising_blocks()
            + overheads.all_reduce_s * len(model.mixers) * math.log2(self.server.tp_size)
            + overheads.all_reduce_s * len(model.mlps) * math.log2(self._mlp_ranks)
        )

    def _quantising_blocks(self) -> int:
        """Those that quantise their inputs before they multiply. Narrow weights alone need no such kernel."""
        count = 0
        if self._operand_bits(self.widths.mixers) < 16:
            count += len(self.model.mixers)
        if self._operand_bits(self.widths.experts) < 16:
            count += len(self.model.mlps)
        return count

    def _read_layers_s(self) -> float:
        """Of the weights that every token is multiplied by."""
        return self._read_weights_s(self.widths.layer_bytes(self.model), self.server.tp_size)

    def _read_head_s(self) -> float:
        head_bytes = self.widths.embedding.bytes_of(self.model.head_parameters)
        return self._read_weights_s(head_bytes, self.server.tp_size)

    def _read_experts_s(self) -> float:
        """Of all of them."""
        expert_bytes = self.widths.experts.bytes_of(self.model.expert_parameters)
        return self._expert_imbalance * self._read_weights_s(expert_bytes, self.server.gpu_count)

    def _read_weights_s(self, size_bytes: float, ranks: int) -> float:
        return size_bytes / (ranks * self.hardware.weight_bytes_per_s)

    def _draft_pass_s(self) -> float:
        """One layer like the others, of which half of the experts are read, and the head."""
        all_layers_s = self._fixed_s() + self._read_layers_s() + self._read_experts_s() / 2
        return all_layers_s / self.model.layer_count + self._read_head_s()

    # What each token and each sequence adds.

    def _own_token_s(self) -> float:
        """The work on a token that falls to its own data-parallel rank: all but the experts."""
        model = self.model
        tp_size = self.server.tp_size
        state_flops = _STATE_FLOPS * sum(mixer.state_matrix_elements for mixer in model.mixers)
        # Norms and residuals are not split among the ranks.
        elementwise_bytes = model.block_count * self.hardware.overheads.hidden_passes * self._hidden_bytes
        return (
            self._matmul_s(model.mixer_parameters, self.widths.mixers, tp_size)
            + self._matmul_s(model.common_mlp_parameters, self.widths.common_mlps, tp_size)
            + state_flops / (tp_size * self._attention_flops)
            + elementwise_bytes / self.hardware.kv_bytes_per_s
            + len(model.mixers) * self._all_reduce_s(tp_size)
        )

    def _shared_token_s(self) -> float:
        """The work on a token that all GPUs share: the experts, and the MLPs' all-reduces."""
        model = self.model
        server = self.server
        overheads = self.hardware.overheads
        as_if_dense_s = self._matmul_s(model.active_expert_parameters, self.widths.experts, server.gpu_count)
        multiplying_s = as_if_dense_s / overheads.expert_speed
        # Under expert parallelism a rank sorts only the tokens of its own experts.
        sorting_ranks = server.gpu_count if server.has_expert_parallel else 1
        sorted_bytes = overheads.expert_passes * model.routed_elements * server.types.precision.activations
        sorting_s = sorted_bytes / (sorting_ranks * self.hardware.kv_bytes_per_s)
        reducing_s = len(model.mlps) * self._all_reduce_s(self._mlp_ranks)
        return self._expert_imbalance * (multiplying_s + sorting_s) + reducing_s

    def _sequence_s(self) -> float:
        """Its token is sampled, and its recurrent state is read and written."""
        state_bytes = self.model.state_bytes(self.server.types.precision.activations)
        state_s = 2 * state_bytes / (self.server.tp_size * self.hardware.kv_bytes_per_s)
        return self.hardware.overheads.sequence_s + state_s

    def _matmul_s(self, parameters: float, width: Width, ranks: int) -> float:
        bits = self._operand_bits(width)
        rates = self.hardware.matmul_flops
        flops_per_s = rates.get(bits, rates[16] * 16 / bits)
        return 2 * parameters / (ranks * flops_per_s)

    def _operand_bits(self, width: Width) -> int:
        """A card with no arithmetic as narrow as the weights widens them as it reads them."""
        rates = self.hardware.matmul_flops
        if int(width.stored_bits) in rates and width.activation_bits in rates:
            return width.activation_bits
        return max(16, width.activation_bits)

    def _all_reduce_s(self, ranks: int) -> float:
        """Every rank sends and receives all but its own share of a token's hidden state, twice."""
        return 2 * (ranks - 1) / ranks * self._hidden_bytes / self.hardware.all_reduce_bytes_per_s

    # Attention. Each read of a cache comes with the number of its entries for one token of context.

    def _context_reads(self) -> list[tuple[CacheRead, float]]:
        """Those that grow with the context."""
        return [(read, 1 / read.tokens_per_entry) for read in self.model.cache_reads if not read.max_entries]

    def _window_reads(self) -> tuple[int, list[tuple[CacheRead, float]]]:
        """The tokens of the longest window, and the reads that a window or an index bounds.

        `StepTimes` has one window, so the entries of a shorter one are spread over the longest.
        """
        bounded = [(read, read.max_entries) for read in self.model.cache_reads if read.max_entries]
        window_tokens = max((entries * read.tokens_per_entry for read, entries in bounded), default=0)
        return window_tokens, [(read, entries / window_tokens) for read, entries in bounded]

    def _prefill_attention_s(self, reads: list[tuple[CacheRead, float]]) -> float:
        """For one new token and one token that it attends to."""
        return sum(entries * self._attention_arithmetic_s(read, read.prefill_flops) for read, entries in reads)

    def _decode_attention_s(self, reads: list[tuple[CacheRead, float]]) -> float:
        """For one token of a sequence's context."""
        return sum(entries * self._decode_entry_s(read) for read, entries in reads)

    def _decode_entry_s(self, read: CacheRead) -> float:
        """A decode is bound by memory or by arithmetic, whichever is slower."""
        element_bytes = self.server.types.precision.kv
        # Ranks beyond the KV heads read copies, and save no time.
        bytes_per_s = self.hardware.kv_bytes_per_s * min(self.server.tp_size, read.kv_heads)
        if element_bytes == 1:
            bytes_per_s *= self.hardware.kv_8_bit_speed
        reading_s = read.entry_bytes(element_bytes) / bytes_per_s
        tokens = 1 + self.server.draft_tokens
        if read.is_selected_by_index:
            # Drafts otherwise share one reading, but here each selects its own entries.
            reading_s *= tokens
        return max(reading_s, tokens * self._attention_arithmetic_s(read, read.decode_flops))

    def _attention_arithmetic_s(self, read: CacheRead, flops: int) -> float:
        if read.is_index:
            # Every rank goes through all of it, in 8 bits.
            return flops / (2 * self._attention_flops)
        return flops / (self.server.tp_size * self._attention_flops)

    @property
    def _attention_flops(self) -> float:
        return self.hardware.attention_flops * 2 / self.server.types.precision.activations

    @property
    def _hidden_bytes(self) -> int:
        return self.model.hidden_size * self.server.types.precision.activations

    @property
    def _mlp_ranks(self) -> int:
        return self.server.gpu_count if self.model.expert_parameters else self.server.tp_size

    @property
    def _expert_imbalance(self) -> float:
        if self.server.has_expert_parallel and self.server.gpu_count > 1:
            return self.hardware.overheads.expert_imbalance
        return 1.0

    @property
    def _draft_layer_factor(self) -> float:
        """On the weights and the KV. A draft model is taken to be one more layer like the others."""
        if not self.server.draft_tokens:
            return 1.0
        return 1 + 1 / self.model.layer_count
