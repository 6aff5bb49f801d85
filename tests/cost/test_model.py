import json
from itertools import product

import msgspec
import pytest

from warmturn.common.errors import UsageError
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.fit import cross_validate, fit_step_times, predict_s
from warmturn.cost.lookup import find_profile, find_timed_profile, load_calibration, types_of
from warmturn.cost.profile import Point
from warmturn.cost.steps import decode_seconds, prefill_seconds, step_seconds

DENSE, EXPERTS = "Qwen/Qwen3-8B", "Qwen/Qwen3-Coder-30B-A3B-Instruct"
HYBRID, LATENT = "Qwen/Qwen3.5-0.8B", "deepseek-ai/DeepSeek-V3"


def profile_of(model, tp_size=1, hardware="h200", **types):
    return find_profile(hardware, model, ServerConfig(types=DataTypes(**types), tp_size=tp_size))


def test_a_hybrid_model_keeps_little_kv_and_a_state():
    profile = profile_of(HYBRID)
    assert (profile.kv_bytes_per_token, round(profile.state_bytes / 2**20, 1)) == (12 * 1024, 18.6)


def test_an_append_costs_more_after_a_long_context_and_experts_are_read_more_by_a_larger_batch():
    times = profile_of(EXPERTS).step_times
    assert prefill_seconds(times, 100_000, 2048) > 5 * prefill_seconds(times, 0, 2048)
    one, eight, sixteen, many, more = (decode_seconds(times, batch, 0) for batch in (1, 8, 16, 64, 72))
    assert one < eight < sixteen < many
    assert sixteen - eight > 3 * (more - many)


def test_a_jump_over_decode_steps_takes_as_long_as_the_steps():
    times = profile_of(DENSE).step_times
    one_by_one_s = sum(step_seconds(times, [(500 + step, 1), (9000 + step, 1)]) for step in range(100))
    assert decode_seconds(times, 2, 9500, steps=100) == pytest.approx(one_by_one_s)


def test_eight_bits_are_faster_and_leave_more_room():
    usual, weights, kv = (
        profile_of(DENSE),
        profile_of(DENSE, quantization="fp8"),
        profile_of(DENSE, kv_cache_dtype="fp8"),
    )
    assert weights.step_times.weights_s < 0.6 * usual.step_times.weights_s
    assert weights.cache_bytes > usual.cache_bytes + 6e9
    assert 2 * kv.kv_bytes_per_token == usual.kv_bytes_per_token
    assert 0.5 < kv.step_times.per_context_token_s / usual.step_times.per_context_token_s < 0.75


def test_ranks_speed_a_step_by_less_than_their_count_and_copy_kv_past_its_heads():
    alone_s, split_s = (prefill_seconds(profile_of(DENSE, size).step_times, 0, 8192) for size in (1, 4))
    assert 2 < alone_s / split_s < 4
    assert [profile_of(EXPERTS, size).kv_copies for size in (4, 8)] == [1, 2]
    assert profile_of(LATENT, 8).kv_copies == 8


@pytest.mark.parametrize(
    ("changes", "tp_size", "cause"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, 1, "quantised by gptq"),
        ({"is_encoder_decoder": True}, 1, "a model with an encoder"),
        ({"num_hidden_layers": 900}, 1, "do not fit on 1 H200"),
        ({}, 3, "cannot be split among 3 ranks"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(tmp_path, changes, tp_size, cause):
    (tmp_path / "config.json").write_text(json.dumps(find_config(DENSE) | changes))
    with pytest.raises(UsageError, match=cause):
        profile_of(str(tmp_path), tp_size)


def test_a_fit_finds_another_device_and_its_error_is_of_points_left_out():
    start, truth = profile_of(DENSE).step_times, profile_of(DENSE, hardware="h20").step_times
    asked = [
        Point(kind="prefill", cached_tokens=cached, new_tokens=new, measured_s=0)
        for cached, new in product((0, 30_000), (64, 512, 4096, 16_384))
    ]
    asked += [
        Point(kind="decode", batch=batch, cached_tokens=context, measured_s=0)
        for batch, context in product((1, 8, 32), (256, 16_000))
    ]
    points = [msgspec.structs.replace(each, measured_s=predict_s(truth, each, 8192)) for each in asked]
    fitted = fit_step_times(start, points, 8192)
    assert prefill_seconds(fitted, 60_000, 2000) == pytest.approx(prefill_seconds(truth, 60_000, 2000), rel=0.05)

    points[2] = msgspec.structs.replace(points[2], measured_s=3 * points[2].measured_s)
    spoilt = cross_validate(start, points, 8192)[2]
    assert spoilt.predicted_s == pytest.approx(spoilt.measured_s / 3, rel=0.1)


def test_a_turns_floor_comes_from_requests_beside_decodes_and_not_from_lone_ones():
    truth = profile_of(DENSE).step_times
    lone = msgspec.structs.replace(truth, least_prefill_s=truth.least_prefill_s * 0.6)
    shapes = [{"cached_tokens": cached, "new_tokens": new} for cached, new in product((0, 30_000), (16, 64, 4096))]
    asked = [Point(kind="prefill", measured_s=0, **shape) for shape in shapes]
    asked += [Point(kind="decode", batch=batch, cached_tokens=9000, measured_s=0) for batch in (1, 8, 32)]
    for kind, shape in product(("mixed_prefill", "mixed_step"), shapes):
        asked.append(Point(kind=kind, batch=2, batch_tokens=600, measured_s=0, **shape))
    points = [
        msgspec.structs.replace(each, measured_s=predict_s(lone if each.kind == "prefill" else truth, each, 8192))
        for each in asked
    ]
    fitted = fit_step_times(msgspec.structs.replace(lone, per_admitted_token_s=1e-7), points, 8192)
    assert fitted.least_prefill_s == pytest.approx(truth.least_prefill_s, rel=0.05)
    assert fitted.per_admitted_token_s == pytest.approx(truth.per_admitted_token_s, rel=0.1)


def calibration_in(folder, types, is_named=True):
    profile = find_profile("h200", DENSE, ServerConfig(types=types))
    path = folder / "calibration.json"
    path.write_bytes(msgspec.json.encode(msgspec.structs.replace(profile, types=types if is_named else None)))
    return str(path)


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("types", [DataTypes(), DataTypes(kv_cache_dtype="fp8"), DataTypes(dtype="float32")])
def test_a_calibration_holds_only_for_its_types_whether_or_not_it_names_them(tmp_path, types, is_named):
    file = calibration_in(tmp_path, types, is_named)
    assert types_of(load_calibration(file)) == types
    assert find_profile(file, DENSE, ServerConfig(types=types)).kv_bytes_per_token == 72 * 1024 * types.precision.kv
    others = {DataTypes(), DataTypes(kv_cache_dtype="fp8"), DataTypes(quantization="fp8"), DataTypes(dtype="float32")}
    for other in others - {types}:
        with pytest.raises(UsageError, match="holds only for the data types that it measured"):
            find_profile(file, DENSE, ServerConfig(types=other))


def test_a_timed_worker_takes_a_calibrations_type_or_refuses_it(tmp_path):
    wide = calibration_in(tmp_path, DataTypes(dtype="float32"))
    assert find_timed_profile(wide, DENSE, "auto", None)[1] == "float32"
    with pytest.raises(UsageError, match="float32 weights and float32 KV, not 16-bit"):
        find_timed_profile(wide, DENSE, "bfloat16", None)
    quantised = calibration_in(tmp_path, DataTypes(quantization="fp8"))
    assert find_timed_profile(quantised, DENSE, "auto", None)[1] == "bfloat16"
    with pytest.raises(UsageError, match="8-bit KV, which timed workers lack"):
        find_timed_profile(calibration_in(tmp_path, DataTypes(kv_cache_dtype="fp8")), DENSE, "auto", None)
