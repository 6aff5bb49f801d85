"""One worker's speeds and room, from a model's parts and a device's rates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from warmturn.common.errors import UsageError, require
from warmturn.common.units import format_bytes
from warmturn.cost.architecture.parts import Architecture, Lookup
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.hardware import Hardware
from warmturn.cost.profile import CostProfile
from warmturn.cost.weights import Width, Widths, widths_of
from warmturn.wire.info import StepTimes

# The rest of a card is for activations and the driver.
USABLE_MEMORY_SHARE = 0.85
# Of each draft token, given those before it. Three then yield 2.95 tokens, where models' own heads have 2.5 to 3.4.
DRAFT_ACCEPTANCE = 0.8
# For each element of a recurrent state: to fade it, write to it and read from it, twice over in a prefill's chunks.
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
    # Each data-parallel rank has so many GPUs, and the experts are spread over all.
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
        model, hardware, server = self.model, self.hardware, self.server
        require(
            model.expert_parameters > 0 or not (server.has_expert_parallel or server.dp_size > 1),
            f"{model_path} has no experts to spread: for data parallelism, give it more workers",
        )
        require(not (cause := model.why_not_split(server.tp_size)), f"{model_path}: {cause}")
        weight_bytes = self.widths.total_bytes(model, server.dp_size) * self._with_draft_layer
        spare_bytes = server.gpu_count * hardware.memory_bytes * server.memory_share - weight_bytes
        if spare_bytes <= 0:
            ranks = f" as {server.dp_size} data-parallel ranks" if server.dp_size > 1 else ""
            raise WeightsTooLargeError(
                f"{model_path} has {format_bytes(weight_bytes)} of weights{ranks}, "
                f"which do not fit on {server.gpu_count} {hardware.name}"
            )
        kv_bytes_per_token, kv_copies, state_bytes = self.cache_sizes()
        return CostProfile(
            model=model_path,
            hardware=hardware.name,
            origin=hardware.origin,
            tp_size=server.tp_size,
            step_times=self.step_times(),
            context_tokens=model.context_tokens,
            cache_bytes=int(spare_bytes),
            host_bytes_per_s=server.gpu_count * hardware.host_bytes_per_s,
            kv_bytes_per_token=kv_bytes_per_token,
            kv_copies=kv_copies,
            state_bytes=state_bytes,
        )

    def cache_sizes(self) -> tuple[int, int, int]:
        """A token's bytes, their copies, and a state's bytes. A window is a state too: a hit needs all of it."""
        model, precision, tp_size = self.model, self.server.types.precision, self.server.tp_size
        token_bytes = model.kv_bytes_per_token(precision.kv)
        copies = round(model.kv_bytes_per_token(precision.kv, tp_size) / token_bytes)
        state_bytes = model.state_bytes(precision.activations) + model.window_bytes(precision.kv, tp_size)
        return round(token_bytes * self._with_draft_layer), copies, state_bytes

    def step_times(self) -> StepTimes:
        model, server, overheads = self.model, self.server, self.hardware.overheads
        growing = [each for each in model.lookups if each.most_entries is None]
        bounded = [each for each in model.lookups if each.most_entries is not None]
        window_tokens = max(((each.most_entries or 0) * each.entry_tokens for each in bounded), default=0)
        # A shorter window costs as much as it would when full, spread over the longest.
        in_window = [(each, (each.most_entries or 0) / window_tokens) for each in bounded]
        in_context = [(each, 1 / each.entry_tokens) for each in growing]
        is_split = server.dp_size > 1
        return StepTimes(
            fixed_s=self._fixed_s(),
            weights_s=self._common_weights_s(),
            experts_s=self._experts_s(),
            expert_share=overheads.expert_spread * model.active_expert_parameters / max(1, model.expert_parameters),
            per_token_s=self._shared_token_s() + (0 if is_split else self._own_token_s()),
            per_own_token_s=self._own_token_s() if is_split else 0,
            per_sequence_s=self._sequence_s() / server.dp_size,
            per_attended_pair_s=self._pair_s(in_context),
            per_context_token_s=self._context_token_s(in_context),
            window_tokens=window_tokens,
            per_window_pair_s=self._pair_s(in_window),
            per_window_token_s=self._context_token_s(in_window),
            dp_size=server.dp_size,
            draft_tokens=server.draft_tokens,
            tokens_per_step=sum(DRAFT_ACCEPTANCE**accepted for accepted in range(server.draft_tokens + 1)),
            drafting_s=server.draft_tokens * self._draft_pass_s(),
            least_prefill_s=(len(model.mixers) + len(model.mlps)) * overheads.prefill_block_s,
            request_s=overheads.request_s,
            per_prompt_token_s=overheads.prompt_token_s,
            echo_share=self.hardware.echo_share,
            per_admitted_token_s=overheads.admitted_token_s,
            has_async_scheduling=self.hardware.has_async_scheduling,
        )

    @property
    def _with_draft_layer(self) -> float:
        """A draft is taken to be one more layer like the others."""
        return 1 + bool(self.server.draft_tokens) / self.model.layer_count

    def _fixed_s(self) -> float:
        model, server, overheads, widths = self.model, self.server, self.hardware.overheads, self.widths
        mixers, expert_layers = len(model.mixers), sum(bool(mlp.experts) for mlp in model.mlps)
        quantised = mixers * (widths.mixers.stored_bits < 16) + len(model.mlps) * (widths.experts.stored_bits < 16)
        doublings = mixers * math.log2(server.tp_size) + len(model.mlps) * math.log2(self._mlp_ranks)
        return (
            (mixers + len(model.mlps)) * overheads.block_s
            + sum(mixer.is_latent for mixer in model.mixers) * overheads.latent_s
            + sum(each.is_index for each in model.lookups) * overheads.index_s
            + sum(not mixer.lookups for mixer in model.mixers) * overheads.recurrent_s
            + expert_layers * overheads.experts_s
            + quantised * overheads.quantised_s
            + doublings * overheads.all_reduce_s
        )

    @property
    def _mlp_ranks(self) -> int:
        return self.server.gpu_count if self.model.expert_parameters else self.server.tp_size

    @property
    def _imbalance(self) -> float:
        is_spread = self.server.has_expert_parallel and self.server.gpu_count > 1
        return self.hardware.overheads.expert_imbalance if is_spread else 1.0

    def _head_s(self) -> float:
        head_bytes = self.widths.embedding.bytes_of(self.model.head_parameters)
        return head_bytes / (self.server.tp_size * self.hardware.weight_bytes_per_s)

    def _common_weights_s(self) -> float:
        layer_bytes = self.widths.layer_bytes(self.model)
        return layer_bytes / (self.server.tp_size * self.hardware.weight_bytes_per_s) + self._head_s()

    def _experts_s(self) -> float:
        expert_bytes = self.widths.experts.bytes_of(self.model.expert_parameters)
        return self._imbalance * expert_bytes / (self.server.gpu_count * self.hardware.weight_bytes_per_s)

    def _draft_pass_s(self) -> float:
        layers_s = self._fixed_s() + self._common_weights_s() - self._head_s() + self._experts_s() / 2
        return layers_s / self.model.layer_count + self._head_s()

    def _matmul_s(self, parameters: float, width: Width, ranks: int) -> float:
        """A card without arithmetic as narrow as the weights widens them."""
        rates = self.hardware.matmul_flops
        is_native = int(width.stored_bits) in rates and width.activation_bits in rates
        flops = rates[width.activation_bits] if is_native else rates[16] * min(1, 16 / width.activation_bits)
        return 2 * parameters / (ranks * flops)

    def _own_token_s(self) -> float:
        """What the ranks that attend to a token do for it."""
        model, widths, tp_size = self.model, self.widths, self.server.tp_size
        state_flops = _STATE_FLOPS * sum(mixer.matrix_elements for mixer in model.mixers)
        passed_bytes = (
            (len(model.mixers) + len(model.mlps)) * self.hardware.overheads.hidden_passes * self._hidden_bytes
        )
        return (
            self._matmul_s(model.mixer_parameters, widths.mixers, tp_size)
            + self._matmul_s(model.common_mlp_parameters, widths.common_mlps, tp_size)
            + state_flops / (tp_size * self._attention_flops)
            + passed_bytes / self.hardware.kv_bytes_per_s
            + len(model.mixers) * self._all_reduce_s(tp_size)
        )

    def _shared_token_s(self) -> float:
        model, server, overheads = self.model, self.server, self.hardware.overheads
        experts_s = self._matmul_s(model.active_expert_parameters, self.widths.experts, self.server.gpu_count)
        reducing_s = len(model.mlps) * self._all_reduce_s(self._mlp_ranks)
        # Under expert parallelism a rank sorts only the tokens of its own experts.
        sorting_ranks = server.gpu_count if server.has_expert_parallel else 1
        sorted_bytes = overheads.expert_passes * model.routed_elements * server.types.precision.activations
        sorting_s = sorted_bytes / (sorting_ranks * self.hardware.kv_bytes_per_s)
        return self._imbalance * (experts_s / overheads.expert_speed + sorting_s) + reducing_s

    @property
    def _hidden_bytes(self) -> int:
        return self.model.hidden_size * self.server.types.precision.activations

    def _all_reduce_s(self, ranks: int) -> float:
        """Every rank sends and receives all but its own share of a token's hidden state, twice."""
        return 2 * (ranks - 1) / ranks * self._hidden_bytes / self.hardware.all_reduce_bytes_per_s

    def _sequence_s(self) -> float:
        """A recurrent state is read and written in every step."""
        state_bytes = self.model.state_bytes(self.server.types.precision.activations)
        state_s = 2 * state_bytes / (self.server.tp_size * self.hardware.kv_bytes_per_s)
        return self.hardware.overheads.sequence_s + state_s

    @property
    def _attention_flops(self) -> float:
        return self.hardware.attention_flops * 2 / self.server.types.precision.activations

    def _arithmetic_s(self, lookup: Lookup, flops: int) -> float:
        """An index multiplies in 8 bits."""
        return flops / (self._attention_flops * (2 if lookup.is_index else self.server.tp_size))

    def _pair_s(self, lookups: Iterable[tuple[Lookup, float]]) -> float:
        """Each comes with its entries for a token."""
        return sum(entries * self._arithmetic_s(each, each.prefill_flops) for each, entries in lookups)

    def _context_token_s(self, lookups: Iterable[tuple[Lookup, float]]) -> float:
        """A decode is bound by memory or by arithmetic. Its drafts share the reading, unless each selects its own."""
        server, total_s = self.server, 0.0
        speed = self.hardware.narrow_kv_speed if server.types.precision.kv == 1 else 1
        for each, entries in lookups:
            rate = speed * self.hardware.kv_bytes_per_s * min(server.tp_size, each.kv_heads)
            is_selected = each.most_entries is not None and each.keeps != "window"
            reads = 1 + server.draft_tokens * is_selected
            reading_s = reads * each.entry_bytes(server.types.precision.kv) / rate
            total_s += entries * max(reading_s, (1 + server.draft_tokens) * self._arithmetic_s(each, each.decode_flops))
        return total_s
