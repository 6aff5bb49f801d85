"""A warm removal between real vLLM servers with our plug-in."""

import random
import uuid

import pytest
from support.engines import KV_BYTES_PER_TOKEN, assert_unpinned, plugin_figure, served
from support.gateways import ADMIN, states, worker_of
from support.http import call, complete, eventually

pytestmark = pytest.mark.timeout(1200)

# vLLM's, on a CPU.
BLOCK = 128


@pytest.mark.parametrize("host_blocks", [0, 64])
def test_a_removed_workers_sessions_go_on_from_their_cache(host, tmp_path, host_blocks):
    flags = ["--host-cache-bytes", host_blocks * BLOCK * KV_BYTES_PER_TOKEN] if host_blocks else []
    with served(tmp_path, "auto", *flags, cache_tokens=24 * BLOCK, context=1024) as fleet:
        old, new = fleet.prefill, fleet.decode
        router = host.router(direct=[old, new], admin_key="admin")
        prompts = {}
        for name in "ab":
            # The answer fills the third block.
            prompt = random.Random(name).choices(range(1000, 9000), k=3 * BLOCK - 4)
            reply = complete(router.url, prompt, 8, session=name, headers={"x-smg-target-worker": "0"})
            prompts[name] = [*prompt, *reply.token_ids, 77]

        call(f"{router.url}/workers/direct-0", headers=ADMIN, method="DELETE")
        eventually(lambda: list(states(router.url)) == ["direct-1"], 120)
        eventually(lambda: plugin_figure(new, "pulled_bytes_total") == 6 * BLOCK * KV_BYTES_PER_TOKEN)
        assert_unpinned(old, new)

        for name, prompt in prompts.items():
            reply = complete(router.url, prompt, 8, session=name, logprobs=0)
            afresh = complete(old.url, prompt, 8, logprobs=0, cache_salt=uuid.uuid4().hex)
            assert (worker_of(reply), reply.route, reply.cached_tokens) == ("direct-1", "direct", 3 * BLOCK)
            assert (reply.token_ids, afresh.cached_tokens) == (afresh.token_ids, 0)
            found, expected = (each.json["choices"][0]["logprobs"]["token_logprobs"] for each in (reply, afresh))
            assert found == pytest.approx(expected, abs=1e-3)
        eventually(lambda: plugin_figure(new, "restored_blocks_total") == (6 if host_blocks else 0))
