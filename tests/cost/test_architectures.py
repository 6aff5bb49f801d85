"""What is read from a configuration, beside what its publisher says and what Transformers builds from it."""

import json
import os
from pathlib import Path

import pytest
import torch
from support.traces import session, trace_of
from transformers import AutoConfig, AutoModelForCausalLM

from warmturn import api
from warmturn.common.errors import UsageError
from warmturn.cost.architecture.reader import architecture_of
from warmturn.cost.configs import bundled_configs, find_config
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.weights import widths_of

MEASURED = os.environ.get("WARMTURN_MEASURED")
needs_configs = pytest.mark.skipif(not MEASURED, reason="WARMTURN_MEASURED names no folder")


def parameters_built_from(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def read(model_path):
    return architecture_of(find_config(str(model_path)), str(model_path))


@pytest.mark.parametrize(
    ("model", "billions", "kv_kib"),
    [
        ("Qwen/Qwen3-8B", 8.2, 144),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", 30.5, 96),
        ("Qwen/Qwen3-Coder-480B-A35B-Instruct", 480, 248),
        ("Qwen/Qwen3.5-397B-A17B", 397, 30),
        ("deepseek-ai/DeepSeek-V3", 671, 68.625),
        # Each layer's index adds 132 bytes.
        ("deepseek-ai/DeepSeek-V3.2", 672, 61 * (1152 + 132) / 1024),
        ("zai-org/GLM-5", 744, 78 * (1152 + 132) / 1024),
        ("MiniMaxAI/MiniMax-M2.5", 229, 248),
        ("moonshotai/Kimi-K2-Instruct", 1026, 68.625),
        # Half of its layers keep only a window.
        ("openai/gpt-oss-120b", 117, 36),
    ],
)
def test_weights_and_kv_are_the_published_sizes(model, billions, kv_kib):
    assert read(model).parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert read(model).kv_bytes_per_token(2) == kv_kib * 1024


def test_gpt_oss_weighs_what_its_checkpoint_does():
    config = find_config("openai/gpt-oss-120b")
    model = read("openai/gpt-oss-120b")
    assert widths_of(model, config, DataTypes(), "").total_bytes(model) == pytest.approx(60.8 * 2**30, rel=0.01)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "mixtral", "qwen2_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "gpt_oss", "gemma3_text"],
)
def test_transformers_builds_as_many_parameters(family):
    config = AutoConfig.for_model(family)
    model = architecture_of(json.loads(config.to_json_string(use_diff=False)), family)
    assert model.parameters == pytest.approx(parameters_built_from(config), rel=0.01)


@pytest.mark.parametrize("family", ["gemma", "gemma2", "gemma3_text", "cohere", "cohere2", "starcoder2"])
def test_what_a_publisher_leaves_to_transformers_is_supplied(family):
    config = AutoConfig.for_model(family)
    whole = json.loads(config.to_json_string(use_diff=False))
    left_out = {"tie_word_embeddings", "layer_types", "_sliding_window_pattern", "sliding_window_pattern"}
    if family.startswith("gemma"):
        left_out |= {"head_dim", "vocab_size", "max_position_embeddings"}
    model = architecture_of({name: value for name, value in whole.items() if name not in left_out}, family)
    assert model == architecture_of(whole, family)
    assert model.parameters == pytest.approx(parameters_built_from(config), rel=0.01)


def test_a_field_of_mamba_beside_layers_that_all_attend_changes_nothing():
    config = find_config("Qwen/Qwen3-8B") | {"layer_types": ["attention"] * 36, "mamba_d_state": 256}
    assert architecture_of(config, "") == read("Qwen/Qwen3-8B")


def test_a_hybrids_mixers_that_are_left_wide_one_by_one_stay_wide(tmp_path):
    names = [f"model.layers.{layer}.{'linear' if (layer + 1) % 4 else 'self'}_attn*" for layer in range(60)]
    declared = {"quantization_config": {"quant_algo": "NVFP4", "exclude_modules": names}}
    (tmp_path / "config.json").write_text(json.dumps(find_config("Qwen/Qwen3.5-397B-A17B") | declared))
    widths = widths_of(read(tmp_path), find_config(str(tmp_path)), DataTypes(), "")
    assert (widths.mixers.stored_bits, widths.experts.stored_bits) == (16, 4.5)


@pytest.mark.parametrize("model", bundled_configs())
def test_a_models_name_says_nothing(model):
    config = find_config(model)
    assert architecture_of(config | {"model_type": "next_years"}, model) == read(model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["hyena"] * 36}, "a layer of the type 'hyena'"),
        ({"layer_types": ["full_attention"]}, "must name every layer"),
        ({"num_hidden_layers": 10**6}, "`num_hidden_layers` from 1 to 4096"),
        ({"hidden_size": None}, "`hidden_size`"),
        ({"hidden_size": "wide"}, "`hidden_size`"),
        ({"num_attention_heads": -1}, "`num_attention_heads`"),
        ({"mamba_d_state": 128}, "both attention and a state"),
    ],
)
def test_what_is_left_is_refused_in_one_line(changes, cause):
    with pytest.raises(UsageError, match=f"^a/model: .*{cause}.*$"):
        architecture_of(find_config("Qwen/Qwen3-8B") | changes, "a/model")


@needs_configs
def test_every_public_configuration_simulates_on_eight_b300():
    trace = trace_of(session("a", [4000, 4100]))
    folders = sorted(Path(MEASURED, "configs").iterdir())
    assert folders
    for folder in folders:
        run = api.simulate(trace, model_path=folder, engine="vllm", hardware="b300", direct_workers=1, direct_tp_size=8)
        assert 0.001 < run.summary.tpot_s.p50 < 0.05, folder


@needs_configs
def test_the_bundled_shapes_are_their_publishers():
    folders = {name: Path(MEASURED, "configs", name.replace("/", "--")) for name in bundled_configs()}
    published = {name: read(folder) for name, folder in folders.items() if folder.is_dir()}
    assert published
    assert {name: read(name) for name in published} == published
