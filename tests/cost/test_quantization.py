"""A checkpoint's quantisation is followed or refused, wherever its publisher put it."""

import json

import pytest

from warmturn.common.errors import UsageError
from warmturn.cost.cards import bundled_cards
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.hardware import achieved, bundled_constants
from warmturn.cost.lookup import find_profile
from warmturn.cost.quantization import kv_cache_dtype_in, quantization_of

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
FP8 = {"quant_method": "fp8"}
FP8_SCHEME = {"num_bits": 8, "type": "float"}


def modelopt(algorithm, kv_cache=None, **fields):
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": kv_cache, **fields}
    return {"hf_quant_config.json": {"producer": {"name": "modelopt"}, "quantization": quantization}}


def compressed(*widths, **fields):
    groups = {str(bits): {"weights": {"num_bits": bits}, "input_activations": FP8_SCHEME} for bits in widths}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **fields}


def in_config(**fields):
    return {"config.json": LLAMA_70B | fields}


def declared(quantization):
    return in_config(quantization_config=quantization)


def ascend(kind, **fields):
    return {"quant_model_description.json": {"lm_head.weight": "FLOAT", "layers.0.q_proj.weight": kind, **fields}}


def shard(**sizes):
    tensors = {dtype: {"dtype": dtype, "data_offsets": [0, size]} for dtype, size in sizes.items()}
    header = json.dumps({"__metadata__": {"format": "pt"}} | tensors).encode()
    return len(header).to_bytes(8, "little") + header


@pytest.fixture
def checkpoint(tmp_path):
    def write(files):
        for name, content in (in_config() | files).items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(tmp_path)

    return write


def on_one_h200(model_path):
    return find_profile("h200", model_path, ServerConfig())


@pytest.mark.parametrize(
    "files",
    [
        modelopt("FP8", exclude_modules=["lm_head"]),
        modelopt("W8A8_SQ_PER_CHANNEL"),
        modelopt("FP8") | declared({"quant_method": "modelopt", "quant_algo": "FP8"}),
        declared(FP8 | {"ignored_layers": ["model.layers.0.mlp.down_proj", "re:visual.*mlp.*", "re:.*mlp.gate$"]}),
        declared({"quant_method": "fbgemm_fp8"}),
        declared({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}),
        declared({"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}),
        {"config.json": {"text_config": LLAMA_70B | {"quantization_config": FP8}, "quantization_config": None}},
        {"config.json": {"text_config": LLAMA_70B, "compression_config": compressed(8)}},
        {"config.json": {"llm_config": LLAMA_70B | {"quantization_config": FP8}}},
        {"config.json": {"language_config": LLAMA_70B | {"quantization_config": FP8}}},
        in_config(compression_config=compressed(8)),
        in_config(quantization={"group_size": 64, "bits": 8}),
        in_config(quantize="w8a8"),
        {"quantize_config.json": {"bits": 8, "group_size": 128}},
        {"params.json": {"quantization": {"qformat_weight": "fp8_e4m3"}}},
        ascend("W8A8_DYNAMIC"),
    ],
)
def test_llama_70b_in_eight_bits_fits_one_h200(checkpoint, files):
    folder = checkpoint(files)
    expected = find_profile("h200", folder, ServerConfig(types=DataTypes(quantization="fp8")))
    assert on_one_h200(folder).cache_bytes == expected.cache_bytes > 40e9
    assert on_one_h200(f"{folder}/config.json").step_times == expected.step_times


def weight_gb(folder):
    return (4 * 150e9 * 0.85 - find_profile("h200", folder, ServerConfig(tp_size=4)).cache_bytes) / 1e9


# Of Llama 70B's 70.55 billion parameters, 2.1 are embeddings, 12.08 attention and 56.37 MLPs.
@pytest.mark.parametrize(
    ("files", "gb"),
    [
        (modelopt("NVFP4", "FP8"), 42.7),
        (modelopt("W4A8_AWQ"), 40.6),
        (declared(compressed(4)), 40.6),
        (declared(compressed(4, format="nvfp4-pack-quantized")), 42.7),
        (declared({"quant_method": "awq", "bits": 4, "kv_cache_scheme": FP8_SCHEME}), 40.6),
        (in_config(quantization={"group_size": 64, "bits": 4}), 40.6),
        ({"quantize_config.json": {"bits": 4, "quant_method": "gptq"}}, 40.6),
        ({"quant_config.json": {"w_bit": 4, "q_group_size": 128}}, 40.6),
        (ascend("W4A8_DYNAMIC"), 40.6),
        (declared(FP8 | {"modules_to_not_convert": ["re:.*self_attn.*"]}), 84.7),
        (declared(compressed(kv_cache_scheme=FP8_SCHEME)), 141.1),
    ],
)
def test_four_bits_and_layers_left_wide_are_weighed(checkpoint, files, gb):
    assert weight_gb(checkpoint(files)) == pytest.approx(gb, abs=0.1)


@pytest.mark.parametrize("key", ["text_config", "llm_config", "language_config"])
def test_the_experts_of_a_model_that_takes_images_get_the_narrower_width(checkpoint, key):
    with_experts = LLAMA_70B | {"num_experts": 8, "num_experts_per_tok": 2}
    config = find_config(checkpoint({"config.json": {key: with_experts, "quantization_config": compressed(4, 8)}}))
    found = quantization_of(config)
    assert (found.bits, found.expert_bits) == (8, 4)


@pytest.mark.parametrize(
    ("files", "method"),
    [
        (modelopt("MIXED_PRECISION"), "MIXED_PRECISION"),
        (modelopt("NVFP4") | declared(FP8), "fp8 and NVFP4"),
        ({"quantize_config.json": {"bits": 3, "quant_method": "gptq"}}, "gptq"),
        ({"model.safetensors": shard(F8_E4M3=900, BF16=100)}, "a method that no file names, .*F8_E4M3"),
        ({"a.safetensors": shard(F16=100), "b.safetensors": shard(I32=900)}, "a method that no file names, .*I32"),
        ({"llama-Q4_K_M.gguf": b"GGUF"}, "a method that no file names, .*Q4_K_M"),
    ],
)
def test_other_widths_are_refused_by_name(checkpoint, files, method):
    with pytest.raises(UsageError, match=f"is quantised by {method}"):
        on_one_h200(checkpoint(files))


@pytest.mark.parametrize(
    "files",
    [
        declared(None),
        in_config(torch_dtype="bfloat16", time_step_limit=[0, float("inf")]),
        {"params.json": {"dim": 8192}},
        {"model.safetensors": shard(BF16=990, I64=10)},
        {"model.safetensors": b"version https://git-lfs.github.com/spec/v1"},
        {
            "model.safetensors.index.json": {"weight_map": {"weight": "named.safetensors"}},
            "named.safetensors": shard(BF16=100),
            "stray.safetensors": shard(I8=900),
        },
    ],
)
def test_a_plain_checkpoint_stays_plain(checkpoint, files):
    assert "quantization_config" not in find_config(checkpoint(files))


def quark(**activations):
    return {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}, **activations}}


@pytest.mark.parametrize(
    ("files", "multiplied_bits"),
    [
        (declared(FP8), 8),
        (declared({"quant_method": "fbgemm_fp8"}), 8),
        (declared(compressed(8)), 8),
        (declared(quark(input_tensors={"dtype": "fp8_e4m3"})), 8),
        (modelopt("W8A8_SQ_PER_CHANNEL"), 8),
        (ascend("W8A8_DYNAMIC"), 8),
        (declared({"quant_method": "gptq", "bits": 8}), 16),
        (declared({"quant_method": "bitsandbytes", "load_in_8bit": True}), 16),
        (declared(compressed(config_groups={"all": {"weights": FP8_SCHEME, "input_activations": None}})), 16),
        (declared(quark(input_tensors=None)), 16),
        (modelopt("W8A16"), 16),
        (modelopt("FP8_PB_WO"), 16),
    ],
)
def test_eight_bit_weights_multiply_faster_only_with_eight_bit_activations(checkpoint, files, multiplied_bits):
    wide = find_profile("h200", checkpoint({}), ServerConfig(tp_size=2)).step_times
    flops = achieved(bundled_cards()["h200"]).matmul_flops
    narrow = find_profile("h200", checkpoint(files), ServerConfig(tp_size=2)).step_times
    saved_s = 68.45e9 / flops[16] - 68.45e9 / flops[multiplied_bits]
    assert wide.per_token_s - narrow.per_token_s == pytest.approx(saved_s, rel=0.01)
    assert narrow.weights_s == pytest.approx(wide.weights_s / 2, rel=0.02)
    quantising_s = 160 * bundled_constants().overheads.quantised_s if multiplied_bits == 8 else 0
    assert narrow.fixed_s - wide.fixed_s == pytest.approx(quantising_s)


def test_a_card_without_eight_bit_arithmetic_spends_no_time_on_quantising_activations(checkpoint):
    wide, narrow = (
        find_profile("a100", checkpoint(files), ServerConfig(tp_size=4)).step_times for files in ({}, declared(FP8))
    )
    assert (narrow.fixed_s, narrow.per_token_s) == (wide.fixed_s, wide.per_token_s)
    assert narrow.weights_s < 0.6 * wide.weights_s


@pytest.mark.parametrize(
    ("files", "kv_cache_dtype"),
    [
        (modelopt("FP8"), "auto"),
        (modelopt("FP8", "FP8"), "fp8"),
        (modelopt(None, "FP8"), "fp8"),
        (modelopt("FP8", "NVFP4"), "nvfp4"),
        (declared(compressed(8, kv_cache_scheme=FP8_SCHEME)), "fp8"),
        (ascend("W8A8", kv_cache_type="C8"), "int8"),
    ],
)
def test_the_kv_cache_is_as_declared_unless_a_flag_says_otherwise(checkpoint, files, kv_cache_dtype):
    config = find_config(checkpoint(files))
    assert kv_cache_dtype_in(config) == kv_cache_dtype
    assert kv_cache_dtype_in(config, "bfloat16") == "bfloat16"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "line 1"),
        (b"[]", "expected a JSON object"),
        (b"[" * 9000, "recursion"),
        (b"[]," * 2_000_001, "the limit"),
    ],
    ids=["torn", "list", "nested", "large"],
)
def test_a_damaged_file_is_named(checkpoint, content, cause):
    with pytest.raises(UsageError, match=f"hf_quant_config.json.*{cause}"):
        find_config(checkpoint({"hf_quant_config.json": content}))
