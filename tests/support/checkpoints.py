"""Small checkpoints, saved by transformers as real ones are."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
END = "<|end|>"
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    # With the default, attention barely matters and a lost page would change nothing.
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}


def random_prompt(length, seed):
    generator = random.Random(seed)
    return [generator.randrange(256) for _ in range(length)]


def save_tokenizer(folder, added_tokens=(), chat_template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END, chat_template=chat_template)
    tokenizer.add_tokens(list(added_tokens))
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_checkpoint(folder, family, seed=0, **config):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL | config), dtype=torch.float32)
    # Norms start at one and biases at zero, which would hide a missing one.
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
        # A state that fades as fast as it does at first would hardly matter.
        if name.endswith("A_log"):
            parameter.data.fill_(-5)
    model.save_pretrained(folder, max_shard_size=max(500_000, model.num_parameters()))
    save_tokenizer(folder)
    return folder


def save_reciter(folder, pieces, chat_template):
    """A model that answers any prompt with these pieces, one token each, and then ends."""
    tokenizer = save_tokenizer(folder, pieces, chat_template)
    recital = [*tokenizer.convert_tokens_to_ids(pieces), tokenizer.eos_token_id]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SMALL), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:, 0] = 1
    for step, token_id in enumerate(recital):
        head[token_id, step] = 10
        embedding[token_id, 0], embedding[token_id, step + 1] = 0, 1
    model.save_pretrained(folder)
    return str(folder)
