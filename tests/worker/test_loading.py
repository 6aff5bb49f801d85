import json
import shutil
from pathlib import Path

import pytest
from support.checkpoints import SMALL, random_prompt
from support.http import call, complete, info

from warmturn.common.errors import UsageError
from warmturn.worker.model.placement import share_of
from warmturn.worker.server import load_model
from warmturn.worker.settings import ModelSettings, WorkerSettings


def test_random_weights_are_the_same_on_every_worker_and_read_bytes(host, tmp_path, device):
    config = tmp_path / "shape.json"
    config.write_text(json.dumps({"model_type": "qwen3", **SMALL}))
    first, second = (
        host.worker(model_path=str(config), random_weights=True, device=device, dtype="bfloat16", kv_cache_bytes="1MiB")
        for _ in range(2)
    )
    assert call(f"{first.url}/tokenize", {"prompt": "é"}).json["tokens"] == [0xC3, 0xA9]
    assert info(first.url)["pages"]["total"] == 2**20 // (2 * 2 * 2 * 16 * 2 * 16)
    complete(first.url, "x" * 40)
    assert complete(second.url, "x" * 40, kv_transfer_params={"remote_bootstrap_addr": first.url}).cached_tokens == 32


@pytest.mark.parametrize("other", [{"seed": 1}, {"rms_norm_eps": 0.1}])
def test_kv_is_never_taken_from_other_weights_of_the_same_shape(host, checkpoint, other):
    first, second = (
        host.worker(model_path=checkpoint(**config), device="cpu", kv_cache_bytes="1MiB") for config in ({}, other)
    )
    complete(first.url, random_prompt(40, seed=1))
    reply = complete(second.url, random_prompt(40, seed=1), kv_transfer_params={"remote_bootstrap_addr": first.url})
    assert reply.cached_tokens == 0
    assert "different weights" in reply.legs[0]["pull_error"]
    assert info(second.url)["failed_pulls"] == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"quantization_config": {"bits": 4}}, "quantised weights"),
        ({"hidden_act": "gelu"}, "gelu activation"),
        ({"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"] * 2}, "sliding-window"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "rope_parameters.*spiral"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": None}}, "rope_parameters.*factor"),
        ({"num_key_value_heads": 4}, "multiple of"),
        ({"intermediate_size": 8}, r"gate_proj.weight is \(160, 96\)"),
        ({"attention_bias": True}, "lacks the tensor"),
    ],
)
def test_a_checkpoint_that_we_cannot_run_is_refused_by_name(checkpoint, tmp_path, changes, cause):
    config = Path(shutil.copytree(checkpoint(), tmp_path / "model")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(UsageError, match=cause):
        load_model(ModelSettings(model_path=str(config.parent), device="cpu"), WorkerSettings())


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", '{"version": "1.0", "trunc'), ("tokenizer.json", "{}"), ("tokenizer_config.json", "[1]")],
)
def test_a_damaged_tokenizer_is_refused_in_one_line(checkpoint, tmp_path, name, content):
    folder = Path(shutil.copytree(checkpoint(), tmp_path / "model"))
    (folder / name).write_text(content)
    with pytest.raises(UsageError, match=r"model: the tokenizer cannot be read: [^\n]+$"):
        load_model(ModelSettings(model_path=str(folder), device="cpu"), WorkerSettings())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_bytes": "1KB"}, "cannot hold one page"),
        ({"transfer_backend": "cuda-ipc"}, "not for KV on cpu"),
        ({"device": "cuda:99"}, "PyTorch finds"),
        ({"model_path": "./no/such/folder"}, "is not a folder"),
    ],
)
def test_options_that_cannot_work_are_refused(checkpoint, options, cause):
    with pytest.raises(UsageError, match=cause):
        load_model(ModelSettings(**{"model_path": checkpoint(), "device": "cpu"} | options), WorkerSettings())


def test_workers_get_equal_and_separate_cores_while_there_are_enough():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert [share_of(cores, index, 2) for index in range(2)] == [cores[:2], cores[2:]]
    assert [share_of(cores, index, 3) for index in range(3)] == [[core] for core in cores[:3]]
    assert [share_of(cores[:1], index, 3) for index in range(3)] == [[[0]], [[4]], [[0]]]
