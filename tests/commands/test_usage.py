import os
import re
import subprocess
import sys

import pytest
from support.processes import run as run_process

from warmturn.cli.main import run
from warmturn.common.units import parse_bytes
from warmturn.trace.load import load_trace

ON_ANY_PORTS = "--router-port 0 --prefill-port-base 0 --decode-port-base 0 --bootstrap-port-base 0"
# These name a command, a file or a variable instead.
WITHOUT_FLAG = re.compile(
    r"no command|WARMTURN_|name at least one run|missing\.|/dev/null|would overwrite|warmturn: \."
)
WHAT_TO_TYPE = re.compile(
    r"\b(add|check|choose|give|leave|loosen|lower|name|put|raise|set|use|write)\b"
    r"|\b(takes?|needs?|must|one of|such as|go in|did you mean)\b",
    re.IGNORECASE,
)
WITH_DISK = f"serve --engine vllm --engine-command true {ON_ANY_PORTS} --disk-cache-bytes"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("benchmark-live --no-such-flag", "benchmark-live has no --no-such-flag"),
        ("route --prot 1", "did you mean --port?"),
        ("serve --model Qwen/Qwen3-8B", "did you mean --model-path?"),
        ("serve --tensor-parallel-size 2", "did you mean --direct-tp-size?"),
        ("serve --max-model-len=4096", '--extra-server-args "--max-model-len ..."'),
        ("route --port http", "--port takes a whole number, not 'http'"),
        ("route --port", "--port needs a value"),
        ("route --port 1 --port 2", "--port is given twice"),
        ("route --engine trt", "--engine takes one of builtin, timed, vllm, sglang, not 'trt'"),
        ("route --follow-dns=maybe", "--follow-dns takes no value"),
        (
            "route http://127.0.0.1:1",
            "follows no flag: give each value after its flag, as in `warmturn route --direct-url",
        ),
        ("rout", "did you mean `route`?"),
        ("--verbose route", "--verbose comes before any command"),
        ("route --help=colour", "give all, more, routing, serving or part of a flag"),
        ("benchmark-live --mechanism teleport", "--mechanism must be one of"),
        ("benchmark-live --policy fastest", "--policy"),
        ("benchmark-live --trace missing.json", "missing.json does not exist"),
        ("benchmark-live --trace . --output-root ../runs", "has no sessions or traces"),
        ("benchmark-live --time-scale 0", "--time-scale must be a number above 0"),
        ("benchmark-live --length-scale nan", "--length-scale must be a number above 0"),
        ("benchmark-live --no-pace --time-scale 2", "--no-pace excludes"),
        ("benchmark-live --kv-cache-bytes lots", "--kv-cache-bytes: 'lots' is not a size"),
        ("benchmark-live --engine timed --transfer-backend tcp", "does not apply to timed workers"),
        ("benchmark-live --direct-workers 2 --mechanism pd-disagg", "needs a prefill worker"),
        ("benchmark-live --prefill-workers 0 --decode-workers 0", "a fleet has from 1"),
        ("benchmark-live --use-trace-as-sample --min-turns 2", "excludes the sampling options"),
        ("benchmark-live --min-turns 999", "--min-turns 999 excludes"),
        ("benchmark-live --output-root /dev/null/runs", "/dev/null/runs: Not a directory"),
        ("serve --disk-cache-bytes 1GB", "--disk-cache-bytes is for vllm, not builtin"),
        ("simulate --engine sglang --disk-cache-bytes 1GB", "--disk-cache-bytes is for vllm, not sglang"),
        ("print-launch --engine vllm --disk-cache-path /kv", "--disk-cache-path needs --disk-cache-bytes"),
        ("print-launch --engine vllm --disk-cache-bytes 0", "--disk-cache-bytes must be above 0"),
        ("print-launch --engine vllm --disk-cache-bytes 4", "at least 100MB for each rank"),
        ("print-launch --engine vllm --disk-cache-bytes 1GB --device cpu", "does not start on a CPU"),
        ("print-launch --engine vllm --disk-cache-bytes 1GB --disk-gb-per-s 6", "is for simulations"),
        (f"{WITH_DISK} 1GB --disk-cache-path /dev/null/kv", "/dev/null is no folder that can be written to"),
        (f"{WITH_DISK} 900000TB", "2 worker(s) take 1637090.5 TiB, and "),
        ("simulate --engine vllm --disk-gb-per-s 6", "--disk-gb-per-s needs --disk-cache-bytes"),
        ("simulate --engine vllm --disk-cache-bytes 1KB", "a simulated tier holds from 1 to"),
        ("plan --engine vllm --disk-gb-per-s 6", "needs --disk-cache-bytes or --kv-plugin"),
        ("simulate --hardware h9000", "neither a calibration, a data sheet nor one of a100"),
        ("simulate --engine vllm --extra-server-args=--pipeline-parallel-size=2", "does not know pipeline parallelism"),
        ("simulate --engine sglang --extra-server-args=--speculative-algorithm=NGRAM", "not by 'NGRAM'"),
        ("simulate --policy lmetric --policy-weights queue=1", "lmetric has no queue"),
        ("simulate --policy-weights queue=-1", "no number below 0"),
        ("simulate --steady-s 60", "--session-rate"),
        ("simulate --engine vllm --extra-server-args=--max-step-tokens=64", "another engine's flag"),
        ("simulate --engine vllm --extra-server-args=-q=gguf", "and not 'gguf'"),
        ("simulate --engine vllm --extra-server-args=-tp=2", "a TP size other than the fleet's"),
        ("simulate --kv-cache-bytes 900GiB", "is more than 1 H200 has"),
        ("plan --engine vllm --direct-extra-server-args=--speculative-config=x", "cannot follow --speculative-config"),
        ("plan --engine vllm --prefill-gpu-ids 6", "needs the counts of workers"),
        ("plan --engine vllm --decode-tp-size 2 --mechanism pd-colo", "has no use under pd-colo"),
        ("plan --timing recorded --max-think-s 5", "applies only with --timing think"),
        ("plan --attainment 90", "a share between 0 and 1"),
        ("plan --session-rate 5", "plan searches for the load"),
        ("sweep --vary session-rate", "takes a flag and its values"),
        ("sweep --vary sesion-rate=1,2", "did you mean --session-rate?"),
        ("sweep --vary session-rate=1,fast", "(with session-rate fast, seed 0)"),
        ("sweep --vary session-rate=1,1.0", "listed twice"),
        ("sweep --vary mechanism=pd-colo,teleport", "--mechanism must be one of"),
        ("sweep --vary mechanism=pd-colo,pd-disagg --direct-workers 2", "needs a prefill worker"),
        ("sweep --vary policy=cost,sticky --policy cost", "both given and varied"),
        ("sweep --vary seed=1,2 --seeds 2", "--seeds excludes"),
        ("sweep --seeds 99999999999", "the most is 10,000"),
        ("sweep --session-rate 1 2", "Several values go in --vary"),
        ("sweep --engine vllm --vary disk-gb-per-s=3,6", "needs --disk-cache-bytes"),
        ("sweep --session-rate", "needs a value"),
        ("sweep --output run.jsonl", "--output-root"),
        ("sweep --trace missing.json", "missing.json does not exist"),
        ("print-launch --extra-server-args=--mem-fraction-static=0.8", "give --engine sglang"),
        ("serve --hardware h200", "--hardware"),
        ("serve --mechanism pd-colo --mechanism pd-disagg", "runs one --mechanism"),
        ("serve --router-port 70000", "--router-port must be from 0 to 65535"),
        ("serve --engine vllm --engine-command /no/vllm --router-port 0", "/no/vllm cannot be run"),
        ("serve --kvcache-seed-only-multiturn-sessions", "needs a trace"),
        ("plan --kvcache-seed-only-multiturn-sessions", "which a router in service lacks"),
        ("route --direct-url http://127.0.0.1:1 --kvcache-seed-only-multiturn-sessions", "needs a trace"),
        ("serve --kvcache-seed-max-decode-transfer-queue-reqs 2", "needs --kvcache-admission-mode worker"),
        ("serve --kvcache-prefill-direct-priority -5", "needs --kvcache-prefill-priority-eviction"),
        ("serve --backpressure-max-pause-s 1", "needs --enable-backpressure"),
        ("serve --fleet f --direct-workers 2", "--direct-workers does not go with --fleet"),
        ("route --fleet f --direct-url http://127.0.0.1:1", "--direct-url does not go with --fleet"),
        ("print-launch --fleet missing.toml", "missing.toml: No such file"),
        ("print-launch --engine vllm --decode-workers 8", "take 9 GPUs, and --gpu-budget is 8"),
        ("print-launch --engine vllm --decode-tp-size 2 --decode-gpu-ids 0", "names 1 GPU(s)"),
        ("print-launch --engine vllm --prefill-gpu-ids 0 --decode-gpu-ids 0", "only built-in workers share"),
        ("print-launch --engine vllm --prefill-gpu-ids a", "takes numbers"),
        ("print-launch --engine vllm --force-rdma", "needs --ib-device"),
        ("print-launch --engine vllm --ib-device mlx5_0 --transfer-backend nixl", "selects Mooncake"),
        ("print-launch --engine vllm --transfer-backend shm", "is not one of vllm's"),
        ("print-launch --engine vllm --kvcache-prefill-priority-eviction", "evicts by age alone"),
        ("print-launch --engine vllm --decode-port-base 30000", "port 30000 on 127.0.0.1 is wanted twice"),
        ("print-launch --engine vllm --decode-workers 0 --direct-workers 1", "needs a decode worker"),
        ("print-launch --engine sglang --prefill-workers 0", "its decode workers cannot prefill"),
        ("print-launch --engine sglang --model-path a/b --kv-cache-bytes 1GB", "sizes its cache in tokens"),
        ("print-launch --engine sglang --router sglang --policy sticky", "is for our router"),
        ("print-launch --prefill-policy random", "needs --router sglang"),
        ("print-launch --engine sglang --router sglang --prefill-policy best", "--prefill-policy"),
        ("print-launch --mechanism pd-colo --decode-extra-server-args x", "has no use in this fleet under pd-colo"),
        ("print-launch --mechanism pd-colo --transfer-backend tcp", "--transfer-backend has no use"),
        ("print-launch --direct-extra-server-args x", "--direct-extra-server-args has no use"),
        ("print-launch --direct-workers 1 --bootstrap-port-base 9000", "--bootstrap-port-base has no use"),
        ("print-launch --direct-workers 1 --kvcache-seed-min-turn-id 2", "--kvcache-seed-min-turn-id has no use"),
        ("print-launch --direct-workers 1 --kvcache-prefill-priority-eviction", "has no use"),
        ("print-launch --host 0.0.0.0 --router-host 10.0.0.1", "the address that the router reaches"),
        ("print-launch --engine vllm --engine-command /opt/bin/python3", "not its Python"),
        ("print-launch --extra-server-args=--port=1", "may not set port"),
        ("print-launch --model-path=", "--model-path is empty"),
        ("print-launch --fleet /dev/null", "describes no fleet"),
        ("print-launch --decode-tp-size 2", "have one rank"),
        ("print-launch --engine vllm --extra-server-args=-dp=two", "-dp takes a count above 0"),
        ("print-launch --engine vllm --mechanism pd-colo --direct-extra-server-args=-dp=2", "have no GPUs for them"),
        ("plan --no-pace", "--no-pace sets the load of one run"),
        ("print-launch --tool-call-parser hermes", "is for vllm and sglang"),
        ("worker --engine vllm --port 0", "starts only built-in workers"),
        ("route --port 0", "name at least one worker"),
        ("route --direct-url http://127.0..1:8000", "--direct-url: 'http://127.0..1:8000' is not a URL"),
        ("route --direct-url localhost:8000", "--direct-url: 'localhost:8000' is not a URL"),
        ("route --direct-url http://127.0.0.1:1 --bootstrap-port 1", "one for each --prefill-url"),
        ("route --direct-url http://127.0.0.1:1 --tls-key k", "needs --tls-cert"),
        ("route --direct-url http://127.0.0.1:1 --api-key k --admin-key k", "must differ"),
        ("route --port 0 --decode-url http://127.0.0.1:1 --mechanism pd-disagg", "needs a prefill worker"),
        ("worker --machine-share 3/2", "--machine-share must be K/N"),
        ("worker --device tpu", "--device must be"),
        ("replay --output out.jsonl", "--trace"),
        ("replay --trace same.jsonl --output same.jsonl", "would overwrite"),
        ("replay --trace a --output .", "is a folder"),
        ("replay --trace a --output b --router-url http://me:secret@127.0.0.1", "may not hold a user or password"),
        ("replay --trace a --output b --pool-poll-no-sessions", "needs --pool-poll-interval-s"),
        ("serve --mechanism pd-colo --kvcache-direct-max-uncached-tokens 5", "applies only to kvcache-centric"),
        ("serve --direct-workers 1 --decode-port-base 5000", "workers that this fleet lacks"),
        ("worker --engine timed --host " + "é" * 80, "cannot listen"),
        ("worker --engine timed --host 0.0.0.0", "set WARMTURN_KV_SECRET"),
        ("print-launch --engine sglang --kv-plugin", "--kv-plugin is for vllm"),
        ("profile", "give --trace"),
        ("profile --baseline-metrics a", "or neither"),
        ("profile --trace a --output a", "would overwrite"),
        ("sample-sessions --trace a --output ./a", "would overwrite"),
        ("normalize-trace-lengths --trace a --output b --max-requests 0", "--max-requests"),
        ("make-small-append-trace --output a --append-input-length 9999999", "turn 2 would be over the limit"),
        ("report", "name at least one"),
        ("report .", "holds no run"),
        ("probe transfer --sizes 512,big", "--sizes takes lengths"),
        ("probe transfer --src-port 8001", "the same server"),
        ("probe transfer --src-port 1 --device cpu", "only to workers that the probe starts"),
        ("probe interference --duration-s 20", "the last injection would come after"),
        ("probe interference --decode-endpoint http://127.0.0.1:1 --variants different", "needs --prefill-endpoint"),
        ("probe eviction --burst-target-index 28", "from 0 to 27"),
        ("probe eviction --burst-requests 5", "needs --burst-target-index"),
        ("make-agent-trace --output .", "is not a regular file"),
        ("make-agent-trace --output a --session-count 9999999", "over the limit"),
    ],
)
def test_bad_usage_is_one_line_with_the_flag_and_what_to_type_and_writes_nothing(
    tmp_path, monkeypatch, capsys, command, cause
):
    monkeypatch.chdir(tmp_path)
    assert run(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "--" in line or WITHOUT_FLAG.search(line)
    assert WHAT_TO_TYPE.search(line)
    assert not list(tmp_path.iterdir())


def test_sizes_parse_as_people_write_them():
    assert [parse_bytes(text) for text in ("8GiB", "1.5 gb", "4096", " 2MIB ")] == [2**33, 15 * 10**8, 4096, 2**21]


def test_each_flag_of_make_agent_trace(tmp_path):
    def made(*flags):
        assert run(["make-agent-trace", "--output", str(tmp_path / "trace.jsonl"), *flags]) == 0
        return load_trace(tmp_path / "trace.jsonl")

    assert made() == made() != made("--seed=1")
    assert len(made("--session-count=3").families()) == 3
    assert len(made("--turns-per-session=48").requests) > 3 * len(made().requests)
    assert made("--system-prompt-tokens=77").families()[1][0].shared_tokens == 77
    assert max(each.input_length for each in made("--compaction-tokens=40000").requests) <= 40_000
    assert made("--subagent-probability=0").session_count() == 16 < made("--subagent-probability=0.5").session_count()


def test_verbose_logs_the_settings(tmp_path):
    quiet, verbose = (run_process("make-agent-trace", "--output", tmp_path / "t", *flags) for flags in ([], ["-v"]))
    assert (quiet.stderr, "'session_count': 16" in verbose.stderr) == ("", True)


def test_without_pytorch_timed_workers_load_and_real_ones_name_the_extra():
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from warmturn.cli.main import run
from warmturn.worker.server import ModelSettings, WorkerSettings, load_model
load_model(ModelSettings(engine="timed"), WorkerSettings())
sys.exit(run(["benchmark-live"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2
    assert "`worker` extra" in done.stderr


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    done = run_process(
        "make-agent-trace", "--output", tmp_path / "café.jsonl", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stdout.rstrip().endswith(r"caf\xe9.jsonl")) == (0, True)
