"""Every flag that release 4f0889c documented. These lists only grow."""

import pytest

from warmturn.cli.commands import app

GROUPS = {
    "Model": """
        --engine --model-path --served-model-name --random-weights --device --dtype --kv-cache-bytes
        --host-cache-bytes --transfer-backend --hardware --link-gb-per-s --speed-up
    """,
    "Engine": """
        --engine-command --kv-events --kv-plugin --kv-cache-dtype --tool-call-parser --reasoning-parser
        --trust-remote-code --ib-device --force-rdma
    """,
    "Fleet": """
        --prefill-workers --decode-workers --direct-workers --prefill-tp-size --decode-tp-size --direct-tp-size
        --prefill-gpu-ids --decode-gpu-ids --direct-gpu-ids --gpu-budget --host --router-host --router-port
        --prefill-port-base --decode-port-base --direct-port-base --bootstrap-port-base --extra-server-args
        --prefill-extra-server-args --decode-extra-server-args --direct-extra-server-args --fleet
    """,
    "Routing": """
        --mechanism --policy --policy-weights --kvcache-direct-max-uncached-tokens --kvcache-admission-mode
        --kvcache-seed-max-resident-tokens --kvcache-seed-max-output-tokens --kvcache-seed-min-turn-id
        --kvcache-seed-only-multiturn-sessions --kvcache-seed-max-inflight-decode
        --kvcache-seed-max-decode-transfer-queue-reqs --kvcache-direct-max-decode-transfer-queue-reqs
        --kvcache-prefill-backup-policy --kvcache-prefill-priority-eviction --kvcache-prefill-direct-priority
        --kvcache-prefill-normal-priority --enable-backpressure --backpressure-max-pause-s
    """,
    "Serving": """
        --api-key --admin-key --worker-api-key --tls-cert --tls-key --worker-ca --record --health-interval-s
        --health-timeout-s --max-attempts --max-concurrent-requests --max-queued-requests --queue-timeout-s
        --drain-timeout-s
    """,
    "Sampling": """
        --session-sample-rate --start-time-s --target-duration-s --min-turns --max-requests
        --min-initial-input-tokens --max-initial-input-tokens --max-append-input-tokens --max-output-tokens
        --min-overlap-ratio --sample-profile
    """,
    "Load": """
        --length-scale --time-scale --timing --max-think-s --session-rate --steady-s --warm-up-s --seed --no-pace
        --request-limit --concurrency-limit
    """,
    "Client": """
        --prompt-format --header-mode --no-stream --stream-idle-timeout-s --pool-poll-interval-s
        --pool-poll-no-sessions --progress-interval-s
    """,
    "Targets": "--slo-ttft-s --slo-ttft-prefill-factor --slo-tpot-ms --max-mean-latency-s",
}
# Each command's own flags, and the groups that it takes.
RELEASED = {
    "benchmark-live": """
        --trace --use-trace-as-sample --output-root --timeout-s --request-timeout-s Model Engine Fleet Routing
        Sampling Load Client Targets
    """,
    "replay": """
        --trace --output --router-url --model --label --timeout-s --api-key Model Engine Fleet Routing Load Client
        Targets
    """,
    "plan": """
        --trace --attainment --output --write-fleet --screen-turns --confirm-turns --seeds --jobs Model Engine Fleet
        Routing Load Targets
    """,
    "calibrate": """
        --url --output --transfer --tp-size --max-step-tokens --longest-s --api-key Model
    """,
    "profile": """
        --trace --output --direct-max-uncached-tokens --metrics --baseline-metrics --candidate-metrics
    """,
    "route": """
        --prefill-url --decode-url --direct-url --bootstrap-port --host-tier-port --fleet --follow-dns --engine
        --host --port Routing Serving
    """,
    "worker": """
        --host --port --bootstrap-port --kv-port --kv-events-port --max-step-tokens --prefill-order
        --max-running-requests --max-cache-tokens --machine-share Model
    """,
    "probe transfer": """
        --label --timeout-s --api-key --src-host --dst-host --src-port --dst-port --src-bp --dst-bp --form --sizes
        --repeats --skip-verify --kv-bytes-per-token --out Model
    """,
    "probe interference": """
        --label --timeout-s --api-key --decode-endpoint --prefill-endpoint --model --prefill-sizes --variants
        --append-tokens --decode-qps --decode-prompt-tokens --decode-output-tokens --duration-s --injections
        --injection-interval-s --start-delay-s --out-dir Model
    """,
    "probe eviction": """
        --label --timeout-s --api-key --base-url --warm-prefixes --prefix-len --pressure-len --output-len
        --probe-output-len --probe-concurrency --burst-target-index --burst-requests --output --baseline Model
    """,
    "simulate": "--trace --output --label Model Engine Fleet Routing Load Targets",
    "report": "--output --csv",
    "serve": "--output-root --timeout-s Model Engine Fleet Routing Serving",
    "print-launch": "--router --prefill-policy --decode-policy Model Engine Fleet Routing",
    "sample-sessions": """
        --trace --output --seed --profile --session-sample-rate --start-time-s --target-duration-s --min-turns
        --max-requests --min-initial-input-tokens --max-initial-input-tokens --max-append-input-tokens
        --max-output-tokens --min-overlap-ratio
    """,
    "normalize-trace-lengths": """
        --trace --output --max-requests --initial-input-length --append-input-length --output-length
    """,
    "make-small-append-trace": """
        --output --session-count --turns-per-session --inter-turn-gap-s --session-stagger-s --initial-input-length
        --append-input-length --output-length
    """,
    "make-agent-trace": """
        --output --session-count --turns-per-session --system-prompt-tokens --compaction-tokens
        --subagent-probability --seed
    """,
}
SWITCHES = """
    --use-trace-as-sample --skip-verify --follow-dns --random-weights --kv-events --kv-plugin --trust-remote-code
    --force-rdma --kvcache-seed-only-multiturn-sessions --kvcache-prefill-priority-eviction --enable-backpressure
    --pool-poll-no-sessions
"""
# These exclude others, so they get a command line of their own.
APART = {"--no-pace": "", "--no-stream": "", "--speed-up": "2 --engine timed"}
# The documented choices, or else a value that goes with all the other flags. Every other flag is given a 2.
VALUES = {
    "--engine": "builtin timed vllm sglang",
    "--device": "auto cpu cuda cuda:1",
    "--dtype": "auto bfloat16 float16 float32",
    "--kv-cache-bytes": "8GiB 500MB 4096",
    "--transfer-backend": "auto tcp shm cuda-ipc nixl mooncake",
    "--mechanism": """
        kvcache-centric turn2+-direct-to-d pd-with-d-append
        pd-disaggregation pd-disagg pd-hybrid baseline-pd-disagg pd-colo direct-d colocation
    """,
    "--policy": "cache-aware cost default sticky kv-aware lmetric dynamo-kv least-ttft",
    "--kvcache-admission-mode": "worker router",
    "--kvcache-prefill-backup-policy": "release-after-transfer capacity-backup",
    "--sample-profile": "default small-append",
    "--profile": "small-append",
    "--timing": "recorded think",
    "--prompt-format": "ids chat",
    "--header-mode": "auto none routing-key target-worker",
    "--form": "auto relayed transfer-id concurrent",
    "--prefill-order": "arrival shortest",
    "--policy-weights": "load-gap=8,least-match=0.5",
    "--variants": "different,same,append",
    "--router": "sglang",
    "--prefill-policy": "round_robin",
    "--decode-policy": "manual",
    "--machine-share": "1/2",
    "--admin-key": "another",
    "--dst-port": "3",
    "--burst-target-index": "0",
}
VALUES |= dict.fromkeys(
    ["--attainment", "--session-sample-rate", "--min-overlap-ratio", "--subagent-probability"], "0.5"
)
VALUES |= dict.fromkeys(
    ["--screen-turns", "--confirm-turns", "--duration-s", "--prefix-len", "--compaction-tokens"], "99"
)
VALUES |= dict.fromkeys(["--prefill-gpu-ids", "--decode-gpu-ids", "--direct-gpu-ids"], "0,1,2,3")
URLS = "--router-url --url --prefill-url --decode-url --direct-url --base-url --decode-endpoint --prefill-endpoint"
VALUES |= {flag: f"http://127.0.0.1:{port}" for port, flag in enumerate(URLS.split(), 1)}


def flags_of(command):
    return [flag for word in RELEASED[command].split() for flag in GROUPS.get(word, word).split()]


def parse(command, *words):
    """That builds the settings, with their checks, and runs nothing."""
    files = ["--trace=in", "--output=out"] if command == "replay" and "--trace" not in words else []
    _, bound, _ = app.parse_args([*command.split(), *files, *words], print_error=False, exit_on_error=False)
    return bound.kwargs


@pytest.mark.parametrize("command", RELEASED)
def test_a_command_takes_every_flag_that_it_was_released_with(command):
    words = []
    for flag in flags_of(command):
        if flag in APART:
            assert parse(command, flag, *APART[flag].split(), "-v")["verbose"]
        elif flag in SWITCHES.split():
            words.append(flag)
        else:
            words += [flag, VALUES.get(flag, "2").split()[0]]
    assert parse(command, *words, "--verbose")["verbose"]


@pytest.mark.parametrize("flag", [flag for flag, values in VALUES.items() if len(values.split()) > 1])
def test_a_flag_takes_every_choice_that_it_was_released_with(flag):
    command = min((name for name in RELEASED if flag in flags_of(name)), key=lambda name: len(flags_of(name)))
    for value in VALUES[flag].split():
        assert repr(value) in repr(parse(command, flag, value))
