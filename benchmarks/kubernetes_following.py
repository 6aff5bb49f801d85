"""How soon a router follows its pods, on a real API server. It exits with 1 if it is late or keeps a stale worker.

python benchmarks/kubernetes_following.py [ROUNDS]

The router and two timed workers run the chart's commands, in network namespaces. Each time runs from the request
that makes a change until the router's /workers shows it. It needs root, and `make install-kubernetes`.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.cluster import Cluster
from support.http import call, complete, eventually
from support.kubelet import BRIDGE_HOST, RunningPod, secret_data
from support.namespaces import on_private_network
from support.processes import run

TARGET_S = 2.0
DEPLOYMENT = "r-m-direct"
SELECTED_BY = "app.kubernetes.io/component"


class Trial:
    """One worker stays throughout. The other's process stays too, while pods at its address come and go."""

    def __init__(self, namespace, router, steady, changing):
        self.times_s = defaultdict(list)
        self._namespace = namespace
        self._router = router
        self._steady = steady
        self._changing = changing
        keys = secret_data(namespace, "r-keys")
        self._admin = {"x-api-key": keys["admin-key"]}
        self._client = {"x-api-key": keys["api-key"]}
        self._labels = namespace.call("GET", f"pods/{changing.name}")["metadata"]["labels"]

    def states(self):
        return {
            each["url"]: each["state"]
            for each in call(f"{self._router.url}/workers", None, self._admin).json["workers"]
        }

    def time(self, what, change, state):
        expected = {self._steady.url: "up"} | ({self._changing.url: state} if state else {})
        started_s = time.monotonic()
        change()
        eventually(lambda: self.states() == expected, 60)
        self.times_s[what].append(time.monotonic() - started_s)

    def round(self):
        namespace, name = self._namespace, self._changing.name
        self.time("Made unready", partial(namespace.set_status, name, False), "down")
        self.time("Made ready", partial(namespace.set_status, name, True), "up")
        self.time("Relabelled out", partial(namespace.relabel, name, {SELECTED_BY: "other"}), None)
        self.time("Relabelled in", partial(namespace.relabel, name, {SELECTED_BY: "worker"}), "up")
        self.time("Deleted, and terminating", partial(namespace.delete_pod, name), None)
        namespace.delete_pod(name, at_once=True)
        self.time(
            "Added", partial(namespace.add_pod, name, self._changing.host.address, {"http": 8000}, self._labels), "up"
        )

    def outage(self):
        """The deleted pod's worker still passes its health checks, so only the API server can tell that it is stale."""
        with self._namespace.cluster.out_of_reach():
            self._namespace.delete_pod(self._changing.name, at_once=True)
            for _ in range(20):
                complete(self._router.url, "x", headers=self._client)
            print(f"Without an API server, 20 turns were served, and {len(self.states())} of 2 workers kept.")
        self.time("Deleted unseen, from the API server's return", lambda: None, None)
        print(f"Stale workers after its return: {len(self.states()) - 1}")


def measure(round_count, folder, hosts):
    values = folder / "values.yaml"
    values.write_text(run("print-values", "--engine=timed", "--served-model-name=m", "--direct-workers=2").stdout)
    with Cluster(folder) as cluster, ExitStack() as stack:
        namespace = cluster.new_namespace()
        namespace.install("r", "--values", values)
        workers = [stack.enter_context(RunningPod(namespace, DEPLOYMENT, name, host)) for name, host in hosts.items()]
        router = stack.enter_context(RunningPod(namespace, "r-router", "router", BRIDGE_HOST))
        for pod in (*workers, router):
            pod.until_ready()
        trial = Trial(namespace, router, *workers)
        for _ in range(round_count):
            trial.round()
        trial.outage()
        return trial.times_s


def main():
    round_count = int(sys.argv[1]) if sys.argv[1:] else 50
    with tempfile.TemporaryDirectory() as folder:
        times_s = on_private_network(["steady", "changing"], partial(measure, round_count, Path(folder)))
    print("| A pod is | Times | Median | Longest |\n|---|---|---|---|")
    for what, each in times_s.items():
        print(f"| {what} | {len(each)} | {1000 * statistics.median(each):.0f} ms | {1000 * max(each):.0f} ms |")
    sys.exit(any(max(each) > TARGET_S for each in times_s.values()))


if __name__ == "__main__":
    main()
