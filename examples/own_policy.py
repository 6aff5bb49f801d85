"""A policy of your own, beside two of ours. Give a trace, or it makes one."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from warmturn.api import Candidate, Policy, Situation, load_trace, simulate


@dataclass
class StayUnlessQueued(Policy):
    longest_queue_s: float = 1.0

    def pick(self, candidates: Sequence[Candidate], situation: Situation) -> Candidate:
        for worker in candidates:
            if worker.is_familiar and worker.queued_prefill_s <= self.longest_queue_s:
                return worker
        return min(candidates, key=lambda worker: (worker.queued_prefill_s, worker.live_tokens))


def compare(path: str) -> None:
    trace = load_trace(path)
    for name, policy in (("sticky", "sticky"), ("yours", StayUnlessQueued), ("cost", "cost")):
        run = simulate(trace, policy=policy, direct_workers=4, hardware="h200", session_rate=1200)
        print(f"{name:7}{run.summary.attainment:4.0%} of {len(run.records)} simulated turns met the targets")


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as made:
        if len(sys.argv) < 2:
            command = ["make-agent-trace", "--session-count", "40", "--output", made.name]
            subprocess.run([sys.executable, "-m", "warmturn", *command], check=True, capture_output=True)
        compare(sys.argv[1] if len(sys.argv) > 1 else made.name)
