"""A session that is taken between its turns gives the same tokens and logits as transformers."""

import pytest
from support.checkpoints import HYBRID, random_prompt
from support.gateways import ADMIN, states
from support.http import assert_at_rest, call, complete, eventually, info
from support.reference import Auditor

FAMILIES = {"qwen3": {}, "qwen3_5_text": HYBRID}


@pytest.mark.parametrize("backend", ["auto", "tcp"])
@pytest.mark.parametrize("host_cache_bytes", [None, "16MiB"])
@pytest.mark.parametrize("family", FAMILIES)
def test_after_a_warm_removal(host, checkpoint, device, family, host_cache_bytes, backend):
    model_path = checkpoint(family, **FAMILIES[family])
    options = {"kv_cache_bytes": "4MiB", "host_cache_bytes": host_cache_bytes, "transfer_backend": backend}
    old, new = (host.worker(model_path=model_path, dtype="float32", device=device, **options) for _ in range(2))
    auditor = Auditor(model_path, old, new)
    router = host.router(direct=[old, new], admin_key="admin")
    prompt = random_prompt(165, seed=1)
    # It has the first blocks already.
    complete(new.url, [*prompt[:40], 300], 1)
    first = auditor.check(router.url, prompt, 20, session="s", headers={"x-smg-target-worker": "0"})
    call(f"{router.url}/workers/direct-0", headers=ADMIN, method="DELETE")
    eventually(lambda: list(states(router.url)) == ["direct-1"])
    assert_at_rest(old.url, new.url)
    old.stop()
    assert info(new.url)["prompt_tokens"]["total"] == 41

    goes_on = auditor.check(router.url, [*prompt, *first.token_ids, 301], session="s")
    rewrites_the_answer = auditor.check(router.url, [*prompt, 302, 303], session="s")
    assert (goes_on.cached_tokens, rewrites_the_answer.cached_tokens) == (176, 160)
    assert_at_rest(new.url)
