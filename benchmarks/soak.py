"""Two routers and two models under mixed routes, disconnects, rollouts and kills. It exits with 1 if anything is amiss.

python benchmarks/soak.py [MINUTES]

The models are small ones with random weights, so that there are many turns. Every answer is held against transformers'.
The caches are small, so that pages are evicted, restored and reused all the time. One router and one decode worker are
never stopped, and their memory is judged. What is amiss is printed in capitals, and the logs are then kept.
"""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import aiohttp
import soak_checks
from soak_clients import Clients
from soak_faults import Faults
from soak_fleet import MODELS, Hang, SoakedFleet
from soak_models import conversations, save_models


async def soak(folder, logs, minutes, outcomes):
    save_models(folder, MODELS)
    async with aiohttp.ClientSession() as http:
        with closing(SoakedFleet(http, folder, logs)) as fleet:
            # The workers are loading meanwhile.
            scripts = {model: list(conversations(folder / model)) for model in MODELS}
            await fleet.start_routers()
            memory = soak_checks.MemoryWatch(fleet.survivors)
            clients = Clients(http, fleet, scripts, outcomes)
            async with asyncio.TaskGroup() as tasks:
                sampling = tasks.create_task(memory.run())
                tasks.create_task(clients.run())
                await Faults(fleet, outcomes).run(60 * minutes)
                sampling.cancel()
                clients.stop()
            outcomes.update(memory.judge())
            outcomes.update(await soak_checks.left_behind(fleet))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("minutes", type=float, nargs="?", default=30, help="Under three may leave some faults untried.")
    minutes = parser.parse_args().minutes
    # Or the fleet would outlive it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs = Path(tempfile.mkdtemp(prefix="warmturn-soak-"))
    print(f"The logs are in {logs}", flush=True)
    outcomes = Counter()
    try:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(soak(Path(folder), logs, minutes, outcomes))
    except* Hang as hangs:
        outcomes.update(f"HUNG until {hang}" for hang in hangs.exceptions)
    finally:
        outcomes.update(soak_checks.found_in(logs))
        outcomes.update(soak_checks.never_tried(outcomes))
        for outcome, count in sorted(outcomes.items()):
            print(f"{count:8} {outcome}")
    if soak_checks.is_amiss(outcomes):
        return 1
    shutil.rmtree(logs)
    return 0


if __name__ == "__main__":
    sys.exit(main())
