"""Fleet files, as people type them."""

import pytest
from support.launches import VLLM

from warmturn.cli.main import run
from warmturn.common.errors import UsageError
from warmturn.fleet.file import load_fleet


def test_a_fleet_file_has_a_disk_tier_and_keeps_its_simulated_speed_from_the_workers(printed, tmp_path):
    path = tmp_path / "fleet.toml"
    path.write_text('engine = "vllm"\ndisk-cache-bytes = 5_000_000_000\ndisk-cache-path = "/kv"\ndisk-gb-per-s = 3\n')
    by_flags = printed(VLLM, "--disk-cache-bytes 5GB --disk-cache-path /kv")
    assert printed("--fleet", path) == by_flags
    assert by_flags["decode-0"].connector["kv_connector"] == "MultiConnector"


FLEET = """format-version = 1
engine = "vllm"
transfer-backend = "mooncake"
decode-tp-size = 2
policy = "sticky"
router-host = "10.0.0.1"

[[hosts]]
host = "10.0.0.2"
prefill-workers = 1
prefill-gpu-ids = "4"

[[hosts]]
host = "gpu-b"
decode-workers = 2
extra-server-args = "--seed 1"
"""


def test_a_fleet_file_gives_each_hosts_commands(printed, fleet_file):
    fleet = printed("--fleet", fleet_file(FLEET))
    assert {name: (each.host, each["CUDA_VISIBLE_DEVICES"], each["--seed"]) for name, each in fleet.items()} == {
        "prefill-0": ("10.0.0.2", "4", None),
        "decode-0": ("gpu-b", "0,1", "1"),
        "decode-1": ("gpu-b", "2,3", "1"),
        "router": ("10.0.0.1", None, None),
    }
    assert (fleet["router"]["--decode-url"], fleet["router"]["--policy"]) == ("http://gpu-b:31000", "sticky")
    assert printed("--fleet", fleet_file(FLEET), "--policy kv-aware")["router"]["--policy"] == "kv-aware"


def test_a_fleet_file_as_people_type_it(fleet_file):
    typed = (
        FLEET.replace("format-version = 1", "# Ours")
        .replace('"vllm"', "'vLLM'")
        .replace("decode-tp-size = 2", 'Decode_TP_Size = "2"')
    )
    typed = typed.replace('"4"', "[4]").replace('"--seed 1"', '["--seed", 1]').replace("policy", "--policy")
    assert load_fleet(fleet_file("\ufeff" + typed.replace("\n", "\r\n\r\n"))) == load_fleet(fleet_file(FLEET))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "version = 2", "line 1: format-version is 2"),
        ('"vllm"', "vllm", "not valid TOML: Invalid value (at line 2"),
        ("policy =", "polcy =", "line 5: polcy is no key"),
        ("decode-workers = 2", 'decode-workers = "two"', "line 15: decode-workers: Expected `int"),
        ("decode-workers = 2", "decode-workers = 5", "line 13: the workers on gpu-b take 10 GPUs"),
        ('"4"', '"4,5"', "line 11: prefill-gpu-ids names 2"),
        ('host = "gpu-b"', 'host = "10.0.0.2"', "line 14: two [[hosts]] have the same address"),
        ('host = "gpu-b"', 'host = "b\\nrm"', "line 14: host takes a name"),
        ('host = "gpu-b"', "", "line 13: a [[hosts]] table needs its `host`"),
        ("decode-tp", "direct-tp", "line 4: direct-tp-size is for workers that this fleet lacks"),
        ('"gpu-b"', '"0.0.0.0"', "line 14: each of several [[hosts]] needs the address"),
        ("decode-workers = 2", 'decode-workers = 2\ndecode-gpu-ids = "0,0,1,2"', "line 16: decode-gpu-ids: GPU 0"),
        ('policy = "sticky"', '# a\u2028b\npolicy = "stuck"', "line 6: policy takes one of"),
        ("--seed 1", "--seed \\u0000HOME\\u0000", "line 16: extra-server-args holds a NUL"),
        ("policy", "a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_fleet_file_is_one_line_with_its_place(fleet_file, capsys, old, new, cause):
    assert run(["print-launch", "--fleet", str(fleet_file(FLEET.replace(old, new)))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "fleet.toml" in line and cause in line


@pytest.mark.parametrize(
    ("others", "bad"),
    [
        ("", 'model-path = " "'),
        ("", 'device = "tpu"'),
        ("", "kv-cache-bytes = 0"),
        ("", 'host-cache-bytes = "much"'),
        ("", "link-gb-per-s = 0"),
        ("", "speed-up = 2"),
        ("", 'engine-command = "\'"'),
        ("", 'engine-command = ""'),
        ("", "force-rdma = true"),
        ("", "disk-cache-bytes = 0"),
        ("", 'disk-cache-path = "/kv"'),
        ("", "kv-plugin = true"),
        ("", "decode-workers = 300"),
        ("", "decode-tp-size = 2"),
        ("", 'decode-gpu-ids = "first"'),
        ("", "router-port = 70000"),
        ("", 'router-host = "a:1"'),
        ("", 'mechanism = "best"'),
        ("", 'policy = "no_such_module:Policy"'),
        ("", 'policy-weights = "luck=1"'),
        ("", 'policy-weights = "1"'),
        ("", "backpressure-max-pause-s = 1"),
        ("", "kvcache-prefill-direct-priority = 1"),
        ("", "kvcache-seed-max-decode-transfer-queue-reqs = 1"),
        ('engine = "timed"', 'device = "cpu"'),
        ('engine = "timed"', "random-weights = true"),
        ('engine = "timed"', 'transfer-backend = "tcp"'),
        ('engine = "vllm"', 'device = "cuda:1"'),
        ('engine = "vllm"', "gpu-budget = 1"),
        ('engine = "vllm"', "kvcache-prefill-priority-eviction = true"),
        ('engine = "sglang"', 'transfer-backend = "tcp"'),
        ('device = "cpu"', 'transfer-backend = "cuda-ipc"'),
        ('host = "0.0.0.0"', 'router-host = "10.0.0.1"'),
        ('extra-server-args = "--seed 1"', 'decode-extra-server-args = "--port 1"'),
        ('extra-server-args = "--seed 1"', 'decode-extra-server-args = "-dp two"'),
    ],
)
def test_a_refusal_names_the_line_of_the_key_at_fault(fleet_file, others, bad):
    with pytest.raises(UsageError, match=r"fleet\.toml, line 3: "):
        load_fleet(fleet_file(f"format-version = 1\n{others}\n{bad}\n"))
