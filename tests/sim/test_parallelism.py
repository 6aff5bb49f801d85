"""Expert and data parallelism, speculation and scheduling, from each engine's own flags."""

import pytest
from support.traces import session, trace_of

from warmturn import api
from warmturn.jobs.simulated.scenario import scenario_of
from warmturn.modelling.fleet_model import model_fleet
from warmturn.routing.config import Mechanism

LATENT, DENSE = "deepseek-ai/DeepSeek-V3", "Qwen/Qwen3-8B"
TRACE = trace_of(session("a", [4000, 4100]))
MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""
EAGLE = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"


def simulate(engine, arguments="", tp_size=8, model=LATENT, trace=TRACE, hardware="b200"):
    fleet = {"direct_workers": 1, "direct_tp_size": tp_size, "hardware": hardware, "gate": False}
    return api.simulate(trace, model_path=model, engine=engine, extra_server_args=arguments, **fleet).summary


def capacity(summary):
    return summary.workers[0].profile.capacity_tokens


@pytest.mark.parametrize(
    ("engine", "arguments", "tp_size"),
    [
        ("vllm", "--data-parallel-size 8 --enable-expert-parallel", 1),
        ("sglang", "--attn-dp-size 8 --ep-size 8", 8),
        ("sglang", "--dp-size 8 --enable-dp-attention --ep-size 8", 8),
    ],
)
def test_data_parallel_ranks_keep_one_copy_of_a_latent_cache_and_prefill_alone(engine, arguments, tp_size):
    whole, spread = simulate(engine), simulate(engine, arguments, tp_size)
    assert 6 * capacity(whole) < capacity(spread) < 8 * capacity(whole)
    assert spread.ttft_s.max > whole.ttft_s.max


@pytest.mark.parametrize(("engine", "arguments"), [("vllm", "--enable-expert-parallel"), ("sglang", "--ep-size 8")])
def test_a_decode_waits_for_the_rank_with_the_busiest_experts(engine, arguments):
    assert 1 < simulate(engine, arguments).tpot_s.p50 / simulate(engine).tpot_s.p50 < 1.2


@pytest.mark.parametrize(("engine", "arguments"), [("vllm", MTP), ("sglang", EAGLE)])
def test_three_drafts_give_tokens_two_to_three_times_as_fast(engine, arguments):
    plain, drafting = simulate(engine), simulate(engine, arguments)
    assert 2 < plain.tpot_s.p50 / drafting.tpot_s.p50 < 2.95
    assert capacity(drafting) < capacity(plain)


def test_four_bit_weights_leave_more_room_and_multiply_faster_only_where_the_card_can():
    flag = "--quantization modelopt_fp4"
    assert capacity(simulate("vllm", flag)) > 1.3 * capacity(simulate("vllm"))
    for hardware, is_faster in (("b200", True), ("h200", False)):
        narrow, wide = (simulate("vllm", each, 1, DENSE, hardware=hardware) for each in (flag, "--quantization fp8"))
        assert (narrow.ttft_s.max < wide.ttft_s.max) == is_faster


def test_a_larger_share_of_memory_makes_room_for_larger_weights():
    with pytest.raises(api.UsageError, match="do not fit on 4 B200"):
        simulate("sglang", tp_size=4)
    assert capacity(simulate("sglang", "--mem-fraction-static 0.95", tp_size=4)) > 100_000


def test_sglang_holds_decodes_through_a_long_prefill_unless_told_to_mix_them():
    trace = trace_of(session("a", [100], output=4), session("b", [40_000], output=1, start_s=0.001))
    held, mixed = (simulate("sglang", each, 1, DENSE, trace) for each in ("", "--enable-mixed-chunk"))
    assert held.tpot_s.max > mixed.tpot_s.max


@pytest.mark.parametrize(
    ("engine", "arguments", "model", "cause"),
    [
        ("vllm", "--enable-expert-parallel", DENSE, "has no experts to spread"),
        ("sglang", "--dp-size 2", LATENT, "makes replicas"),
        ("sglang", "--ep-size 3", LATENT, "does not divide"),
        ("sglang", f"{EAGLE} --speculative-num-draft-tokens 8", LATENT, "one more than"),
        ("vllm", MTP.replace("3", "99"), LATENT, "up to 16 draft tokens"),
        ("vllm", "--speculative-config {", LATENT, "cannot follow --speculative-config"),
    ],
)
def test_what_is_left_is_refused(engine, arguments, model, cause):
    with pytest.raises(api.UsageError, match=cause):
        simulate(engine, arguments, 4, model, hardware="b300")


@pytest.mark.parametrize(
    ("engine", "arguments", "tp_size", "tiers"), [("vllm", "-dp 8", 1, 8), ("sglang", "--attn-dp-size 8", 8, 1)]
)
def test_sizes_count_for_each_data_parallel_rank_where_the_engine_gives_each_its_own(engine, arguments, tp_size, tiers):
    fleet = {"direct_workers": 1, "direct_tp_size": tp_size, "hardware": "b200", "extra_server_args": arguments}
    sizes = {"kv_cache_bytes": "8GB", "host_cache_bytes": "16GB"}
    scenario = scenario_of(fleet | sizes | {"model_path": LATENT, "engine": engine})
    (worker,) = model_fleet(scenario.fleet, Mechanism.PD_COLO, 16).workers
    assert worker.limits.page_count * worker.page_bytes == pytest.approx(8 * 8e9, rel=1e-3)
    assert worker.limits.host_page_count * worker.page_bytes == pytest.approx(tiers * 16e9, rel=1e-3)
