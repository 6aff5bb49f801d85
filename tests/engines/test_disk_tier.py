"""Our plug-in beside vLLM's own stores. What comes back must give the bits that a hit on the device gave.

Both stores use CUDA's streams and events. On a CPU, support/cudaless_stores.py stands in for those.
"""

import json
import os
import shlex
import subprocess
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psutil
import pytest
from engines.test_plugin_exactness import DTYPE, MODELS, SHAPE, TOKEN_BYTES, bits_of, clear_device
from support import engines
from support.checkpoints import random_prompt
from support.engines import ON_GPU, assert_unpinned, installed, served
from support.gateways import worker_of
from support.http import call, complete, eventually

from warmturn.common.network import free_port
from warmturn.wire.prometheus import MetricsPage

pytestmark = pytest.mark.timeout(1800)

BLOCK = 128
KV_BYTES_PER_TOKEN = MODELS["dense"].bytes_of(1)
DEVICE_TOKENS, HOST_TOKENS, DISK_TOKENS = 12 * BLOCK, 16 * BLOCK, 400 * BLOCK
FILLERS = count(1000)


def prompt_of(blocks, seed):
    return random_prompt(blocks * BLOCK + 5, seed=seed)


def figure(worker, name):
    return MetricsPage(call(f"{worker.url}/metrics").content).total(f"vllm:{name}") or 0


def disk_tokens(worker):
    return figure(worker, "simple_kv_offload_load_blocks_total") * BLOCK


def pulled_tokens(worker):
    return figure(worker, "warmturn_pulled_bytes_total") / KV_BYTES_PER_TOKEN


def answer(url, prompt, **fields):
    reply = complete(url, prompt, 8, logprobs=0, **fields)
    return reply.cached_tokens, bits_of(reply)


def answer_on_a_hit(worker, prompt):
    complete(worker.url, prompt, 1)
    return answer(worker.url, prompt)


def push_out_of_memory(worker):
    for _ in range(3):
        eventually(lambda: not figure(worker, "kv_cache_usage_perc"))
        complete(worker.url, prompt_of(9, seed=next(FILLERS)), 1)


@contextmanager
def pair_with(folder, checkpoint, *flags, model=MODELS["dense"], cache_tokens=DEVICE_TOKENS):
    flags += ("--model-path", checkpoint(model.family, **SHAPE | model.config))
    flags += ("--tool-call-parser", "none", "--reasoning-parser", "none")
    stand_in = "" if ON_GPU else "--worker-extension-cls support.cudaless_stores.Loaded"
    options = {
        "dtype": DTYPE,
        "cache_tokens": cache_tokens,
        "token_bytes": model.full_layers * TOKEN_BYTES,
        "context": 10 * BLOCK,
        "vllm_arguments": f"{model.vllm_arguments} {stand_in}",
        "environment": {"PYTHONPATH": f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}"},
    }
    usual_flags = engines.fleet_flags

    def with_any_device(*arguments, **options):
        """`serve` refuses a disk tier on a CPU."""
        return ["auto" if word == "cpu" else word for word in usual_flags(*arguments, **options)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "fleet_flags", with_any_device)
        with served(folder, "auto", *flags, **options) as fleet:
            fleet.pull = {"remote_host": "127.0.0.1", "remote_port": fleet.bootstrap_port}
            yield fleet


@pytest.fixture(scope="class")
def pair(tmp_path_factory, checkpoint):
    disk = tmp_path_factory.mktemp("disk")
    # As vLLM would name its own file.
    (disk / "decode-0.rank_0").write_text("the user's")
    flags = ["--host-cache-bytes", HOST_TOKENS * KV_BYTES_PER_TOKEN, "--kv-events"]
    flags += ["--disk-cache-path", disk, "--disk-cache-bytes", DISK_TOKENS * KV_BYTES_PER_TOKEN]
    with pair_with(tmp_path_factory.mktemp("logs"), checkpoint, *flags) as fleet:
        fleet.disk = disk
        yield fleet


class TestDisk:
    def test_a_session_that_has_left_both_upper_tiers_comes_back_from_disk(self, host, pair):
        workers = [pair.prefill, pair.decode]
        router = host.router(direct=workers)
        assert router.core.workers.specs["direct-0"].disk_capacity_tokens == pytest.approx(DISK_TOKENS, rel=0.1)
        prompt = prompt_of(6, seed=1)
        home = workers[int(worker_of(complete(router.url, prompt, 1, session="sleeper"))[-1])]
        expected = answer(home.url, prompt)
        assert expected[0] == 6 * BLOCK

        push_out_of_memory(home)
        read, restored = disk_tokens(home), figure(home, "warmturn_restored_blocks_total")
        assert answer(router.url, prompt, session="sleeper") == expected
        eventually(lambda: disk_tokens(home) - read == 6 * BLOCK)
        assert figure(home, "warmturn_restored_blocks_total") == restored

    def test_a_longer_hit_on_disk_beats_a_shorter_one_on_a_peer(self, pair):
        reader, prompt = pair.decode, prompt_of(7, seed=2)
        expected = answer_on_a_hit(reader, prompt)
        push_out_of_memory(reader)
        complete(pair.prefill.url, prompt[: 2 * BLOCK + 1], 1)

        read, pulled = disk_tokens(reader), pulled_tokens(reader)
        assert answer(reader.url, prompt, kv_transfer_params=pair.pull) == expected
        eventually(lambda: disk_tokens(reader) - read == 7 * BLOCK)
        assert pulled_tokens(reader) == pulled
        # The lease that lost is given back.
        assert_unpinned(pair.prefill)
        assert not figure(reader, "warmturn_failed_pulls_total")

    @pytest.mark.parametrize("blocks_on_disk", [2, 7])
    def test_a_peer_that_has_no_less_beats_the_disk(self, pair, blocks_on_disk):
        reader, prompt = pair.decode, prompt_of(7, seed=10 + blocks_on_disk)
        complete(reader.url, prompt[: blocks_on_disk * BLOCK + 1], 1)
        push_out_of_memory(reader)
        expected = answer_on_a_hit(pair.prefill, prompt)

        read, pulled = disk_tokens(reader), pulled_tokens(reader)
        assert answer(reader.url, prompt, kv_transfer_params=pair.pull) == expected
        eventually(lambda: pulled_tokens(reader) - pulled == 7 * BLOCK)
        assert disk_tokens(reader) == read

    def test_the_host_tier_is_read_while_it_has_as_much(self, pair):
        worker, prompt = pair.decode, prompt_of(4, seed=3)
        expected = answer_on_a_hit(worker, prompt)
        eventually(lambda: not figure(worker, "kv_cache_usage_perc"))
        complete(worker.url, prompt_of(9, seed=next(FILLERS)), 1)

        read, restored = disk_tokens(worker), figure(worker, "warmturn_restored_blocks_total")
        assert answer(worker.url, prompt) == expected
        eventually(lambda: figure(worker, "warmturn_restored_blocks_total") > restored)
        assert disk_tokens(worker) == read

    def test_what_was_pulled_is_saved_to_disk_too(self, pair):
        reader, prompt = pair.decode, prompt_of(5, seed=4)
        expected = answer_on_a_hit(pair.prefill, prompt)
        complete(reader.url, prompt, 1, kv_transfer_params=pair.pull)
        push_out_of_memory(reader)

        read = disk_tokens(reader)
        assert answer(reader.url, prompt) == expected
        eventually(lambda: disk_tokens(reader) - read == 5 * BLOCK)

    def test_a_flush_empties_it(self, pair):
        worker, prompt = pair.decode, prompt_of(3, seed=5)
        complete(worker.url, prompt, 1)
        eventually(lambda: call(f"{worker.url}/reset_prefix_cache?reset_external=true", b"").json["success"])
        assert complete(worker.url, prompt, 1).cached_tokens == 0

    def test_its_files_are_private_have_no_name_and_replace_nothing(self, pair):
        assert [(path.name, path.read_text()) for path in pair.disk.iterdir()] == [("decode-0.rank_0", "the user's")]
        files = [path.stat() for path in open_files_of_children() if str(path.readlink()).startswith(str(pair.disk))]
        assert [(each.st_nlink, each.st_mode & 0o777) for each in files] == [(0, 0o600)] * 2
        assert all(each.st_size <= DISK_TOKENS * KV_BYTES_PER_TOKEN for each in files)


def open_files_of_children():
    children = psutil.Process().children(recursive=True)
    return [path for child in children for path in Path(f"/proc/{child.pid}/fd").iterdir() if path.is_file()]


@pytest.mark.parametrize("name", ["sliding-window", "gated-delta"])
def test_a_hybrid_model_comes_back_from_disk_and_still_hands_off(tmp_path, checkpoint, name):
    if name == "gated-delta" and not ON_GPU:
        pytest.skip("vLLM's CPU build lacks its kernels")
    flags = ["--disk-cache-path", tmp_path / "disk", "--disk-cache-bytes", "1GB", "--mechanism", "pd-disaggregation"]
    with pair_with(tmp_path, checkpoint, *flags, model=MODELS[name], cache_tokens=7000) as fleet:
        worker, prompt = fleet.prefill, random_prompt(1200, seed=1)
        expected = answer_on_a_hit(worker, prompt)
        assert expected[0] > len(prompt) / 2
        clear_device(worker)
        assert answer(worker.url, prompt) == expected
        eventually(lambda: disk_tokens(worker))

        assert answer(fleet.url, prompt)[1] == expected[1]
        eventually(lambda: pulled_tokens(fleet.decode))
        clear_device(fleet.decode)
        assert answer(fleet.decode.url, prompt) == expected
        eventually(lambda: disk_tokens(fleet.decode))


@contextmanager
def mooncake_master():
    script = "import mooncake; print(mooncake.__path__[0])"
    found = subprocess.run(
        [installed("WARMTURN_VLLM_PYTHON"), "-c", script], capture_output=True, text=True, check=False
    )
    if found.returncode:
        pytest.skip("Mooncake is not installed beside vLLM")
    port = free_port()
    flags = ["--rpc_address=127.0.0.1", f"--rpc_port={port}", f"--metrics_port={free_port()}"]
    with subprocess.Popen([Path(found.stdout.strip(), "mooncake_master"), *flags]) as master:
        try:
            yield f"127.0.0.1:{port}"
        finally:
            master.kill()


def test_beside_mooncake_store_the_longest_hit_wins_too(tmp_path, checkpoint, monkeypatch):
    """As docs/memory.md writes it by hand. Only the decode worker has the store."""
    module = {"kv_role": "kv_both", "kv_connector_module_path": "warmturn_vllm"}
    children = [
        module | {"kv_connector": "WarmturnConnector", "kv_connector_extra_config": {"port": free_port()}},
        {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"},
    ]
    config = module | {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": children}}
    arguments = shlex.join(["--kv-transfer-config", json.dumps(config | {"kv_load_failure_policy": "recompute"})])
    with mooncake_master() as master:
        store = {"metadata_server": "P2PHANDSHAKE", "master_server_address": master, "protocol": "tcp"}
        sizes = {"global_segment_size": "1GB", "local_buffer_size": "256MB"}
        (tmp_path / "mooncake.json").write_text(json.dumps(store | sizes))
        monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(tmp_path / "mooncake.json"))
        with pair_with(tmp_path, checkpoint, "--decode-extra-server-args", arguments) as fleet:
            reader, stored, lent = fleet.decode, prompt_of(7, seed=1), prompt_of(7, seed=2)
            from_store = answer_on_a_hit(reader, stored)
            complete(reader.url, lent[: 2 * BLOCK + 1], 1)
            push_out_of_memory(reader)
            complete(fleet.prefill.url, stored[: 2 * BLOCK + 1], 1)
            from_peer = answer_on_a_hit(fleet.prefill, lent)

            assert answer(reader.url, stored, kv_transfer_params=fleet.pull) == from_store
            assert answer(reader.url, lent, kv_transfer_params=fleet.pull) == from_peer
            eventually(lambda: pulled_tokens(reader) == 7 * BLOCK)
