"""The Llama and Qwen decoder, over a flat batch of tokens from many sequences."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from warmturn.worker.model.checkpoint import Weights, rotary_embedding
from warmturn.worker.model.layer_reader import LayerReader
from warmturn.worker.model.layers import Context, Operations
from warmturn.worker.model.shape import ModelShape


class Decoder:
    def __init__(self, config: PreTrainedConfig, shape: ModelShape, weights: Weights, operations: Operations) -> None:
        self.shape = shape
        self.epsilon = float(config.rms_norm_eps)
        self._operations = operations
        self._embedding = weights.take("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        self.cos, self.sin = _rotation_tables(config, shape, self._embedding)
        reader = LayerReader(config, shape, weights, operations, rotated_pairs=self.cos.shape[1])
        self._layers = list(map(reader.layer, range(shape.num_hidden_layers)))
        self._final_norm = reader.norm("model.norm", shape.hidden_size)
        head = self._embedding if config.tie_word_embeddings else weights.take("lm_head.weight", *self._embedding.shape)
        self._head = operations.linear(head, None)

    def logits(self, token_ids: Tensor, last_rows: Tensor, context: Context) -> Tensor:
        """Run every token, and return next-token logits for the rows in `last_rows`."""
        add_and_norm = self._operations.add_and_norm
        epsilon = self.epsilon
        update = self._embedding.index_select(0, token_ids)
        residual = torch.zeros_like(update)
        for layer in self._layers:
            update = layer.mixer(add_and_norm(residual, update, layer.mixer_norm, epsilon), context)
            if layer is self._layers[-1]:
                # From here on the other rows lead to nothing.
                residual = residual.index_select(0, last_rows)
                update = update.index_select(0, last_rows)
            update = layer.mlp(add_and_norm(residual, update, layer.mlp_norm, epsilon), self._operations)
        return self._head(add_and_norm(residual, update, self._final_norm, epsilon))


def _rotation_tables(config: PreTrainedConfig, shape: ModelShape, like: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines by position and rotated pair."""
    rotary = rotary_embedding(config)
    angles = torch.arange(shape.max_position_embeddings, dtype=torch.float32)[:, None] * rotary.inv_freq
    cos = angles.cos() * rotary.attention_scaling
    sin = angles.sin() * rotary.attention_scaling
    return cos.to(like), sin.to(like)
