"""A real engine starts from a planned file, with the cache and the context that the plan counted on."""

import re

import msgspec
import pytest
from support.engines import KV_BYTES_PER_TOKEN, ON_GPU, installed
from support.http import call
from support.processes import running, succeed, wait_until_up
from support.traces import session, trace_file

from warmturn.common.network import free_port
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_profile
from warmturn.worker.settings import DEFAULT_MODEL

CACHE_TOKENS = 8192
COMMANDS = {"vllm": "WARMTURN_VLLM", "sglang": "WARMTURN_SGLANG_PYTHON"}
SMALL_AND_EAGER = {
    "vllm": "--enforce-eager --gpu-memory-utilization 0.1",
    "sglang": "--attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --sleep-on-idle",
}


def cache_tokens_of(engine, url):
    metrics = call(url + "/metrics").content.decode()
    if engine == "sglang":
        return float(re.search(r"^sglang:max_total_num_tokens\S* (\S+)", metrics, re.MULTILINE)[1])
    stated = dict(re.findall(r'(\w+)="([^"]*)"', re.search(r"^vllm:cache_config_info.*", metrics, re.MULTILINE)[0]))
    return int(stated["num_gpu_blocks"]) * int(stated["block_size"])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", COMMANDS)
def test_a_planned_fleet_starts_as_planned(engine, tmp_path):
    command = installed(COMMANDS[engine])
    types = DataTypes(dtype="float32")
    profile = msgspec.structs.replace(
        find_profile("h20", DEFAULT_MODEL, ServerConfig(types=types)),
        hardware="H20" if ON_GPU else "CPU",
        engine=engine,
        types=types,
        max_step_tokens=1024,
        context_tokens=4096,
        cache_bytes=CACHE_TOKENS * KV_BYTES_PER_TOKEN,
    )
    (tmp_path / "profile.json").write_bytes(msgspec.json.encode(profile))
    trace = trace_file(tmp_path, session("a", [3000, 3100]), has_common_clock=False)
    fleet = tmp_path / "fleet.toml"
    port = free_port()
    worker_port = free_port()
    flags = ["--trace", trace, "--hardware", tmp_path / "profile.json", "--engine-command", command]
    flags += ["--direct-workers", 1, "--mechanism", "pd-colo", "--router-port", port, "--direct-port-base", worker_port]
    succeed("plan", *flags, "--screen-turns", 50, "--confirm-turns", 50, "--seeds", 1, "--write-fleet", fleet)
    fleet.write_text(f'{fleet.read_text()}extra-server-args = "{SMALL_AND_EAGER[engine]}"\n')

    with running("serve", "--fleet", fleet, "--output-root", tmp_path) as process:
        wait_until_up(process, port, 800)
        worker_url = f"http://127.0.0.1:{worker_port}"
        assert call(worker_url + "/v1/models").json["data"][0]["max_model_len"] == 4096
        assert cache_tokens_of(engine, worker_url) == CACHE_TOKENS
