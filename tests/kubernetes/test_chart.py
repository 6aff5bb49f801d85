"""The chart and its values, as real helm renders them and a real API server takes them."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import tomli_w
import yaml
from support.cluster import CHART, helm
from support.http import eventually
from support.kubelet import RunningPod, expanded, secret_data
from support.namespaces import NetworkHost

from warmturn import __version__
from warmturn.cli.main import run

STORED = Path(__file__).parents[1] / "stored" / "version-1"
VLLM = ["--engine=vllm", "--model-path=Qwen/Qwen3-32B", "--served-model-name=m"]
HERE = NetworkHost("127.0.0.9", [])
TRICKY = """a "b" 'c' $(WARMTURN_WORKER_API_KEY) $$ $HOME `id` {{ fail "x" }} <no value> \\n
---
kind: é😀 240.111.111.111"""
# An engine that tells what it was given.
ECHO = """
import json, os, sys
config = sys.argv[sys.argv.index("--config") + 1] if "--config" in sys.argv else os.devnull
print(json.dumps([sys.argv, dict(os.environ), open(config).read(), os.getpid()]))
"""


@pytest.fixture
def rendered(tmp_path):
    def manifests(*flags, release="r"):
        done = helm("template", release, CHART, "--set=image=w", "--namespace=n", *flags, folder=tmp_path)
        assert done.returncode == 0, done.stderr
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout)}

    return manifests


def container_of(deployment):
    return deployment["spec"]["template"]["spec"]["containers"][0]


def groups_in(values):
    (model,) = yaml.safe_load(values.read_text())["models"].values()
    return model["workers"]


@pytest.mark.parametrize(
    "keys",
    [
        {"engine": "vllm", "kv-plugin": True, "prefill-tp-size": 2, "kv-events": True, "host-cache-bytes": "8GB"},
        {"engine": "vllm", "transfer-backend": "mooncake", "extra-server-args": "--max-num-seqs 8"},
        {"engine": "builtin", "device": "cpu", "kv-cache-bytes": "1GB"},
    ],
)
def test_a_pod_has_the_command_that_print_launch_gives_a_host(values_of, tmp_path, capsys, monkeypatch, keys):
    monkeypatch.setenv("WARMTURN_WORKER_API_KEY", "k")
    addresses = {"prefill": "10.0.0.2", "decode": "10.0.0.3"}
    hosts = [{"host": host, f"{role}-workers": 1, f"{role}-port-base": 8000} for role, host in addresses.items()]
    fleet = tmp_path / "fleet.toml"
    fleet.write_text(tomli_w.dumps(keys | {"router-port": 80, "hosts": hosts}))
    groups = groups_in(values_of("--fleet", fleet))
    assert run(["print-launch", "--fleet", str(fleet)]) == 0
    script = capsys.readouterr().out
    for role, address in addresses.items():
        printed = shlex.split(script.partition(f"# {role}-0, on {address}\n")[2].splitlines()[0])
        _, *arguments = (expanded(word, {"POD_IP": address}) for word in groups[role]["command"])
        assert printed[-len(arguments) :] == arguments


def test_a_fleet_on_hosts_becomes_groups_of_pods(values_of, tmp_path, rendered):
    (tmp_path / "fleet.toml").write_text("""engine = "vllm"
        served-model-name = "m"
        hardware = "h200"
        kv-plugin = true
        disk-cache-bytes = "2TB"
        policy = "sticky"
        decode-tp-size = 2
        hosts = [
            {host = "node-1.invalid", prefill-workers = 2, decode-workers = 3},
            {host = "node-2.invalid", decode-workers = 4},
            {host = "node-3.invalid", decode-workers = 1, decode-extra-server-args = "--data-parallel-size 4"},
        ]""")
    values = values_of("--fleet", tmp_path / "fleet.toml")
    assert [each for each in ("invalid", "CUDA_VISIBLE_DEVICES", sys.prefix) if each in values.read_text()] == []
    manifests = rendered("-f", values, "--set=models.m.workers.prefill.pod.diskStorageClass=nvme")
    deployments = {name: manifests["Deployment", f"r-m-{name}"] for name in ("prefill", "decode", "decode-2")}
    assert [each["spec"]["replicas"] for each in deployments.values()] == [2, 7, 1]
    resources = [container_of(each)["resources"] for each in deployments.values()]
    assert [each["limits"]["nvidia.com/gpu"] for each in resources] == [1, 2, 8]
    assert [each.get("requests") for each in resources[:2]] == [None, {"ephemeral-storage": 2 * 10**12}]
    claim = deployments["prefill"]["spec"]["template"]["spec"]["volumes"][-1]["ephemeral"]["volumeClaimTemplate"]
    assert claim["spec"]["storageClassName"] == "nvme"
    assert container_of(manifests["Deployment", "r-router"])["args"][-2:] == ["--policy", "sticky"]
    assert all(("PodDisruptionBudget", name) in manifests for kind, name in manifests if kind == "Deployment")


@pytest.mark.parametrize(
    ("flags", "ports"),
    [
        ("--transfer-backend mooncake", {"prefill": {"bootstrap": 8998}, "decode": {}}),
        ("--direct-workers 2 --host-cache-bytes 8GB", {"direct": {"host-tier": 8998}}),
        ("--kv-plugin", {"prefill": {}, "decode": {}}),
        ("--mechanism pd-colo", {"direct": {}}),
    ],
)
def test_a_port_is_named_only_where_that_selects_the_right_hand_off(values_of, flags, ports):
    groups = groups_in(values_of(*VLLM, *flags.split()))
    assert {name: group["ports"] for name, group in groups.items()} == {
        name: {"http": 8000} | side for name, side in ports.items()
    }


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_engine_gets_its_key_its_address_and_users_text_as_it_was_typed(values_of, namespace, tmp_path, engine):
    (tmp_path / "engine.py").write_text(ECHO)
    program = shlex.join([sys.executable, str(tmp_path / "engine.py"), "serve"])
    flags = [f"--engine={engine}", "--engine-command", program, "--direct-workers=1", "--served-model-name=m"]
    values = values_of(*flags, "--extra-server-args", shlex.join(["--chat-template", TRICKY, "1e3", "y"]))
    namespace.install("r", "-f", values, "--set=models.m.workers.direct.args={--last}")
    with RunningPod(namespace, "r-m-direct", "a", HERE) as pod:
        assert pod.process.wait(60) == 0
    arguments, environment, config, pid = json.loads(pod.log_path.read_text())
    keys = secret_data(namespace, "r-keys")
    assert arguments[-5:] == ["--chat-template", TRICKY, "1e3", "y", "--last"]
    assert arguments[arguments.index("--host") + 1] == environment[f"{engine.upper()}_HOST_IP"] == HERE.address
    assert pid == pod.process.pid, "SIGTERM reaches the engine itself"
    assert not any(key in word for key in keys.values() for word in arguments)
    assert {keys["api-key"], keys["admin-key"]}.isdisjoint(environment.values())
    if engine == "vllm":
        assert environment["VLLM_API_KEY"] == keys["worker-api-key"]
        assert (Path(environment["PYTHONPATH"]) / "warmturn" / "vllm.py").exists()
    else:
        assert yaml.safe_load(config) == {"api-key": keys["worker-api-key"]}


def test_users_text_in_the_charts_own_values_stays_text(rendered, tmp_path):
    router = {"modelAliases": [{"pattern": TRICKY, "model": TRICKY}], "pod": {"annotations": {"a": TRICKY}}}
    (tmp_path / "v.json").write_text(json.dumps({"router": router}, ensure_ascii=False))
    deployment = rendered("-f", tmp_path / "v.json", release="123")["Deployment", "123-router"]
    alias = expanded(container_of(deployment)["args"][-1], {"WARMTURN_WORKER_API_KEY": "k"})
    assert alias == f"--model-alias={TRICKY}={TRICKY}"
    assert deployment["spec"]["template"]["metadata"]["annotations"] == {"a": TRICKY}


def test_several_models_install_with_monitoring_and_scaling(values_of, namespace):
    for group, version, kind in (
        ("keda.sh", "v1alpha1", "ScaledObject"),
        ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ):
        define_resource(namespace.cluster, group, version, kind)
    names = ['a "quoted" name', "模型", "007", "org/" + "long-" * 20]
    files = [values_of("--engine=sglang", "--direct-workers=2", "--served-model-name", name) for name in names]
    release = "r" * 53
    scaling = [
        "autoscaling.prometheusUrl=http://prometheus.invalid",
        "models.a-quoted-name.workers.direct.maxReplicas=9",
    ]
    flags = [f"--values={each}" for each in files] + [
        f"--set={each}" for each in (*scaling, "serviceMonitor.enabled=true")
    ]
    namespace.install(release, *flags)

    deployments = namespace.call("GET", "deployments", group="apps/v1")["items"]
    assert len(deployments) == 5
    (monitor,) = namespace.call("GET", "servicemonitors", group="monitoring.coreos.com/v1")["items"]
    selector = ",".join(f"{name}={value}" for name, value in monitor["spec"]["selector"]["matchLabels"].items())
    (service,) = namespace.call("GET", f"services?labelSelector={selector}")["items"]
    (scaled,) = namespace.call("GET", "scaledobjects", group="keda.sh/v1alpha1")["items"]
    (trigger,) = scaled["spec"]["triggers"]
    labels = f'namespace="{namespace.name}",service="{service["metadata"]["name"]}",model="a \\"quoted\\" name"'
    assert trigger["metadata"]["query"] == f"max(warmturn_gate_demand{{{labels}}})"
    assert (scaled["spec"]["minReplicaCount"], scaled["spec"]["maxReplicaCount"]) == (2, 9)

    keys = secret_data(namespace, "r" * 53 + "-keys")
    target = f"deployments/{scaled['spec']['scaleTargetRef']['name']}"
    namespace.call("PATCH", f"{target}/scale", {"spec": {"replicas": 7}}, group="apps/v1")
    namespace.install(release, *flags, "--set=router.drainTimeoutSeconds=5")
    assert namespace.call("GET", target, group="apps/v1")["spec"]["replicas"] == 7
    assert secret_data(namespace, "r" * 53 + "-keys") == keys
    assert len(set(keys.values())) == 5
    (endpoint,) = monitor["spec"]["endpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": f"{release}-keys", "key": "metrics-key"}}
    (router,) = (each for each in deployments if container_of(each)["name"] == "router")
    assert {f"--expect-model={name}" for name in names} <= set(container_of(router)["args"])
    annotations = [each["spec"]["template"]["metadata"]["annotations"] for each in deployments if each is not router]
    assert {each["warmturn/served-model-name"] for each in annotations} == set(names)


def define_resource(cluster, group, version, kind):
    """Without its operator's schema."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": kind}, "versions": versions}
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    eventually(lambda: cluster.ask("GET", f"/apis/{group}/{version}/{plural}")[0] == 200, 30, 0.1)


def test_the_router_may_only_list_and_watch_its_namespaces_pods(namespace):
    namespace.install("r", "--set=keys.secretName=mine")
    cluster = namespace.cluster

    def rules_of(account, where):
        path, body = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", {"spec": {"namespace": where}}
        return json.loads(cluster.ask("POST", path, body, namespace.token_of(account))[1])["status"]["resourceRules"]

    everyones = rules_of("default", namespace.name)
    own = [rule for rule in rules_of("r-router", namespace.name) if rule not in everyones]
    assert own == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}]
    assert all(rule in everyones for rule in rules_of("r-router", "default"))
    assert cluster.ask("GET", namespace.path("secrets/r-keys"))[0] == 404

    strictest = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    cluster.call("PATCH", f"/api/v1/namespaces/{namespace.name}", strictest)
    template = namespace.call("GET", "deployments/r-router", group="apps/v1")["spec"]["template"]
    variables = namespace.create_pod("router", template)["spec"]["containers"][0]["env"]
    assert {each["valueFrom"]["secretKeyRef"]["name"] for each in variables} == {"mine"}


def test_a_groups_pod_goes_over_its_models_and_that_over_all_workers(values_of, rendered):
    settings = [
        "workerPod.nodeSelector.pool=all,workerPod.nodeSelector.zone=a,workerPod.gpuResource=amd.com/gpu",
        "models.m.pod.nodeSelector.pool=model,models.m.pod.terminationGracePeriodSeconds=60",
        "models.m.workers.decode.pod.nodeSelector.pool=group,models.m.workers.decode.pod.env.PYTHONPATH=/own",
        "networkPolicy.httpFrom[0].ipBlock.cidr=10.1.0.0/16",
    ]
    manifests = rendered("-f", values_of(*VLLM), *(f"--set={each}" for each in settings))
    prefill, decode = (manifests["Deployment", f"r-m-{role}"]["spec"]["template"] for role in ("prefill", "decode"))
    assert [each["spec"]["nodeSelector"] for each in (prefill, decode)] == [
        {"pool": "model", "zone": "a"},
        {"pool": "group", "zone": "a"},
    ]
    (container,) = decode["spec"]["containers"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    assert (variables["PYTHONPATH"], variables["WARMTURN_PRE_STOP_S"]) == ("/opt/warmturn:/own", "50")
    assert container["resources"] == {"limits": {"amd.com/gpu": 1}}
    policy = manifests["NetworkPolicy", "r-workers"]["spec"]
    assert policy["podSelector"]["matchLabels"].items() <= decode["metadata"]["labels"].items()
    assert policy["ingress"][1] == {"from": [{"ipBlock": {"cidr": "10.1.0.0/16"}}], "ports": [{"port": "http"}]}


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("image=", "name your build of deploy/Dockerfile"),
        ("formatVersion=2", "/formatVersion"),
        ("router.replica=2", "'replica' not allowed"),
        ("router.replicas=two", "/router/replicas"),
        ("models.m.workers.decode.role=both", "/models/m/workers/decode/role"),
        ("models.typo.pod.startupSeconds=60", "/models/typo"),
        ("models.m.workers.decode.maxReplicas=4", "maxReplicas needs autoscaling.prometheusUrl"),
        ("models.m.workers.decode.maxReplicas=1,autoscaling.prometheusUrl=http://p", "from 1 to its maxReplicas"),
        (
            "models.m.workers.decode.maxReplicas=4,autoscaling.prometheusUrl=http://p,router.args={--no-gate}",
            "--no-gate",
        ),
        ("models.m.routing={--mechanism,pd-colo}", "models.other.routing differs from models.m.routing"),
        ("router.args={--admin-key=k}", "router.args may not have --admin-key"),
        ("router.args={--peer-url=http://a}", "router.args may not have --peer-url"),
        ("router.args={--port=80}", "router.args may not have --port"),
    ],
)
def test_bad_values_get_one_line_that_names_the_cause(values_of, tmp_path, setting, cause):
    files = [values_of(*VLLM, "--decode-workers=2"), values_of("--served-model-name=other")]
    flags = [f"--values={each}" for each in files]
    done = helm("template", "r", CHART, "--set=image=w", *flags, "--set", setting, folder=tmp_path)
    assert (done.returncode, sum(cause in line for line in done.stderr.splitlines())) == (1, 1), done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--engine=vllm", "--extra-server-args=--hf-token abc"], "hold a secret"),
        (["--engine=sglang", "--extra-server-args=--config own.yaml"], "--config holds a secret"),
        (["--transfer-backend=shm"], "does not reach another pod"),
        (["--served-model-name=a\x85"], "cannot hold all the characters"),
        (["--direct-workers=1", "--mechanism=pd-disagg"], "needs a prefill worker"),
        (["--fleet=fleet.toml"], "fleet.toml, line 2: decode-workers"),
    ],
)
def test_a_fleet_that_cannot_be_values_gets_one_line(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    Path("own.yaml").write_text("admin-api-key: abc\n")
    Path("fleet.toml").write_text('engine = "vllm"\ndecode-workers = "many"\n')
    assert run(["print-values", *flags]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n"), cause in printed.err) == ("", 1, True)


def test_a_model_in_a_folder_is_to_be_mounted(capsys):
    assert run(["print-values", "--engine=vllm", "--model-path=/models/a"]) == 0
    assert "need /models/a: mount it" in capsys.readouterr().err


def test_stored_values_and_a_stored_fleet_still_render(values_of, rendered):
    for values in (STORED / "values.yaml", values_of("--fleet", STORED / "fleet.toml")):
        deployments = [each for (kind, _), each in rendered("-f", values).items() if kind == "Deployment"]
        commands = [container_of(each)["command"] for each in deployments]
        assert all(group["command"] in commands for group in groups_in(values).values())


def test_the_chart_has_our_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["version"] == __version__
