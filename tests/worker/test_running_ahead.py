"""A decode step begins before the last has ended, and the answers are those of steps that wait for each other."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support.checkpoints import HYBRID, random_prompt
from support.http import assert_at_rest, complete, eventually, info, send


@pytest.fixture(params=[("qwen3", {}), ("qwen3_5_text", HYBRID)], ids=["dense", "hybrid"])
def start(request, host, checkpoint, device):
    family, config = request.param

    def start_worker(kv_cache_bytes="8MiB"):
        options = {"dtype": "float32", "device": device, "kv_cache_bytes": kv_cache_bytes, "max_running_requests": 8}
        worker = host.worker(model_path=checkpoint(family, **config), **options)
        runner, worker.followed = worker.core.model.runner, []
        forward = runner.forward

        def counted(batch, token_ids=None):
            worker.followed.append(token_ids is not None)
            if token_ids is None:
                return forward(batch)
            if device == "cuda":
                return forward(batch, token_ids)
            return forward([replace(work, token_ids=token_ids[[row]].int().numpy()) for row, work in enumerate(batch)])

        runner.forward = counted
        # A CPU gains nothing by it, so it is told to here.
        runner.is_one_launch = lambda batch: all(len(work.token_ids) == 1 for work in batch)
        return worker

    return start_worker


def waited_for(worker, prompt, max_tokens, **fields):
    """A step with log-probabilities is not followed."""
    return complete(worker.url, prompt, max_tokens, logprobs=0, cache_salt="apart", **fields).token_ids


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 7}])
def test_the_tokens_are_the_same(start, sampling):
    worker, prompts = start(), [random_prompt(length, seed=length) for length in (5, 31, 60)]
    expected = [waited_for(worker, prompt, 40, **sampling) for prompt in prompts]
    assert not any(worker.followed)
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda prompt: complete(worker.url, prompt, 40, **sampling), prompts))
    assert [reply.token_ids for reply in replies] == expected
    assert sum(worker.followed) >= 30
    assert_at_rest(worker.url)


def test_the_step_after_a_stop_gives_no_token_and_leaves_a_sound_cache(start):
    worker, prompt = start(), random_prompt(22, seed=1)
    varied = {"temperature": 30.0, "seed": 2}
    answer = waited_for(worker, prompt, 13, **varied)
    assert len(set(answer[8:]) - set(answer[:8])) == 5, "each stops the answer at its own place"
    # Around a block's end, and in the last steps before the length.
    for length in range(9, 14):
        salt = {"cache_salt": str(length)}
        stopped = complete(worker.url, prompt, 13, stop_token_ids=[answer[length - 1]], **salt, **varied)
        assert (stopped.token_ids, stopped.json["usage"]["completion_tokens"]) == (answer[:length], length)
        longer = [*prompt, *stopped.token_ids, *random_prompt(9, seed=2)]
        next_turn = complete(worker.url, longer, 6, **salt)
        assert next_turn.token_ids == waited_for(worker, longer, 6)
        assert next_turn.cached_tokens == (32 if length >= 10 else 16)
    assert_at_rest(worker.url)


def test_a_newcomer_does_not_wait_for_the_answer_and_a_client_may_leave(start):
    worker, prompt = start(), random_prompt(20, seed=1)
    expected = waited_for(worker, prompt, 4)
    body = {"prompt": [1, 2], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    client = send(f"{worker.url}/v1/completions", body)
    eventually(lambda: any(worker.followed))
    assert complete(worker.url, prompt, 4).token_ids == expected
    assert info(worker.url)["load"]["running_requests"] == 1
    client.close()
    assert_at_rest(worker.url)


@pytest.mark.slow
def test_requests_that_are_preempted_answer_the_same(start):
    worker, prompts = start(kv_cache_bytes="640KiB"), [random_prompt(30, seed) for seed in range(4)]
    tokens = worker.core.model.limits.capacity_tokens // 2
    expected = [waited_for(worker, prompt, tokens) for prompt in prompts]
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda prompt: complete(worker.url, prompt, tokens), prompts))
    assert [reply.token_ids for reply in replies] == expected
    assert any(leg["preemptions"] for reply in replies for leg in reply.legs)
    assert_at_rest(worker.url)
