"""The workers' preStop hook, before routers that will not let its pod go."""

import subprocess
import sys
from urllib.parse import urlsplit

from aiohttp import web
from support.cluster import CHART


def run_hook(router, limit_s):
    environment = {
        "WARMTURN_ROUTERS": urlsplit(router.url).netloc,
        "POD_NAME": "a",
        "WARMTURN_METRICS_KEY": "scraper",
        "WARMTURN_PRE_STOP_S": str(limit_s),
    }
    subprocess.run([sys.executable, "-I", CHART / "files" / "pre_stop.py"], env=environment, check=True, timeout=60)


def test_a_failed_answer_is_not_taken_for_leave_to_stop(host):
    answers = [(200, 'worker_pod="a"'), (503, ""), (200, 'worker_pod="a"'), (200, 'worker_pod="ab"'), (200, "unread")]

    async def metrics(request):
        status, text = answers.pop(0)
        return web.Response(status=status, text=text)

    run_hook(host.mock({"/metrics": metrics}), 600)
    assert answers == [(200, "unread")]


def test_it_ends_before_the_grace_period_does(host):
    asked = []

    async def metrics(request):
        asked.append(request.headers["Authorization"])
        return web.Response(text='worker_pod="a"')

    run_hook(host.mock({"/metrics": metrics}), 1)
    assert 1 <= len(asked) <= 3
    assert set(asked) == {"Bearer scraper"}
