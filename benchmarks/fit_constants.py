"""Fits the cost model's constants to measured runs and to three calibrations, and writes them into the package.

python benchmarks/fit_constants.py MEASURED
"""

import math
import sys
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import tomli_w
from measured_runs import print_errors, read_rows
from published_timings import H20_PREFILLS_S

from warmturn.common.errors import UsageError
from warmturn.cost.cards import bundled_cards
from warmturn.cost.configs import find_config
from warmturn.cost.dtypes import DataTypes
from warmturn.cost.estimate import Estimate, ServerConfig
from warmturn.cost.fit import least_squares, predict_s
from warmturn.cost.hardware import CONSTANTS_FILE, Constants, achieved, cpu
from warmturn.cost.lookup import AGENT_MODEL
from warmturn.cost.profile import Point, load_profile
from warmturn.cost.steps import decode_seconds, intake_seconds, step_seconds

STEP_TOKENS = 8192
# The only one with good decodes at an agent's length of context.
OWN_CALIBRATION = Path(__file__).parents[1] / "tests/sim/recorded/calibration.json"
# Where the fit starts. Each is what the physics suggests, and what the rows cannot tell apart stays near it.
GUESSES = {
    "efficiencies": {
        "weights": 0.9,
        "kv": 0.85,
        "matmul": 0.65,
        "attention": 0.55,
        "all_reduce": 0.65,
        "low_precision_power": 0.75,
        "falloff_power": 0.17,
    },
    "overheads": {
        "block_s": 10e-6,
        "latent_s": 15e-6,
        "index_s": 50e-6,
        "recurrent_s": 20e-6,
        "experts_s": 20e-6,
        "quantised_s": 6e-6,
        "all_reduce_s": 4e-6,
        "prefill_block_s": 200e-6,
        "sequence_s": 15e-6,
        "request_s": 6e-3,
        "prompt_token_s": 0.9e-6,
        "admitted_token_s": 0.4e-6,
        "hidden_passes": 8.0,
        "expert_passes": 4.0,
        "expert_speed": 0.6,
        "expert_imbalance": 1.1,
    },
    "sglang": {"prefill_block": 4.0, "sequence": 1.0},
}
NAMES = [(table, name) for table, values in GUESSES.items() for name in values]
# The rows of one deployment share their errors, so 900 of them say about as much as a few dozen independent ones.
# With a weaker pull, a constant that only one or two models determine takes on their quirks.
PULL_OF_GUESS = 0.7
# Some rows are saturated or odd, so an error counts less and less past this.
USUAL_ERROR = 0.1
TTFT_WEIGHT = 0.35
# Only the calibrations have long contexts, and only of them do we know every flag.
CALIBRATION_WEIGHT = 4.0
# Past this, a TTFT is mostly the run's first queue.
MAX_TTFT_CONCURRENCY = 8
# Past this, the decodes of the folder's calibrations overlap their prefills.
MAX_DECODE_CONTEXT = 8192
ROUNDS = 20


def constants_at(logs):
    """Each unknown is the logarithm of a constant over its guess."""
    tables = {table: {} for table in GUESSES}
    for (table, name), log in zip(NAMES, logs, strict=True):
        tables[table][name] = float(GUESSES[table][name] * np.exp(log))
    return msgspec.convert(tables, Constants)


def estimate_on_any_device(model_path, server):
    """Reading a model is slow, so it is done once. `profile_at` puts the card in."""
    return Estimate.of(find_config(model_path), model_path, cpu(1), server)


@cache
def estimate_of(deployment):
    server = ServerConfig(
        engine=deployment.engine,
        types=DataTypes(quantization=deployment.quantization, kv_cache_dtype=deployment.kv_cache_dtype),
        tp_size=deployment.tp_size,
        has_expert_parallel=deployment.has_expert_parallel,
    )
    return estimate_on_any_device(deployment.model_path, server)


def profile_at(estimate, card, constants):
    hardware = achieved(bundled_cards()[card], estimate.server.engine, constants)
    try:
        return Estimate(estimate.model, estimate.widths, hardware, estimate.server).profile("")
    except UsageError:
        return None


def closed_loop(row, profile):
    """TTFT and TPOT by a formula, which is a thousand times as quick as a simulation."""
    times = profile.step_times
    mean_share = (1 + row.least_share) / 2
    prompt = round(mean_share * row.input_tokens)
    answer = mean_share * row.output_tokens
    context = prompt + answer / 2
    request_bytes = context * profile.kv_bytes_per_token * profile.kv_copies + 2 * profile.state_bytes
    batch = max(1, min(row.concurrency, int(profile.cache_bytes / request_bytes)))
    decode_s = decode_seconds(times, batch, batch * round(context))
    # The step with a request's prefill, and how long that holds up each of the other requests.
    if row.deployment.engine == "vllm":
        # The decodes share that step. Their attention would be paid anyway, so it is left out of both terms.
        prefill_s = step_seconds(times, [(0, prompt), (0, batch)], prompt, decode_s)
        stall_s = prefill_s - decode_seconds(times, batch, 0)
    elif row.least_share < 1:
        prefill_s = stall_s = step_seconds(times, [(0, prompt)], prompt, decode_s)
    else:
        # Requests of one length go in waves: all are prefilled together, and the mean one waits for half of them.
        together = max(1, min(batch, STEP_TOKENS // prompt))
        prefill_s = step_seconds(times, [(0, prompt)] * together)
        stall_s = prefill_s / together / 2
    # A tenth of the requests come in the first burst, and those queue behind half of the others.
    queued_prefills = (batch - 1) / 20
    ttft_s = intake_seconds(times, prompt) + decode_s + prefill_s * (1 + queued_prefills)
    tpot_s = decode_s + (batch - 1) * stall_s / answer
    return ttft_s, tpot_s


def answers_at(rows, constants):
    """Each row's TTFT and TPOT, or None where it is refused."""
    deployments = {row.deployment for row in rows}
    profiles = {each: profile_at(estimate_of(each), each.card, constants) for each in deployments}
    return [profiles[row.deployment] and closed_loop(row, profiles[row.deployment]) for row in rows]


def calibrations_in(folder):
    """Each as its card, its model's estimate and its points."""
    files = [(card, Path(folder) / f"{card}-vllm.json", MAX_DECODE_CONTEXT) for card in ("h100", "h200")]
    for card, file, max_context in [*files, ("h200", OWN_CALIBRATION, math.inf)]:
        measured = load_profile(file)
        points = [each for each in measured.points if each.kind != "decode" or each.cached_tokens <= max_context]
        yield card, estimate_on_any_device(measured.model, ServerConfig()), points
    points = [
        Point(kind="prefill", cached_tokens=0, new_tokens=tokens, measured_s=seconds)
        for tokens, seconds in H20_PREFILLS_S.items()
    ]
    yield "h20", estimate_on_any_device(AGENT_MODEL, ServerConfig()), points


def calibration_ratios(calibrations, constants):
    for card, estimate, points in calibrations:
        times = profile_at(estimate, card, constants).step_times
        for point in points:
            yield card, point.kind, predict_s(times, point, STEP_TOKENS) / point.measured_s


def softened(ratios):
    """Residuals whose squares are Cauchy's loss."""
    logs = np.log(ratios)
    return np.sign(logs) * USUAL_ERROR * np.sqrt(np.log1p((logs / USUAL_ERROR) ** 2))


def fit(rows, folder):
    calibrations = list(calibrations_in(folder))

    def errors(logs):
        constants = constants_at(logs)
        answered = [(row, answer) for row, answer in zip(rows, answers_at(rows, constants), strict=True) if answer]
        tpots = [tpot_s / row.tpot_s for row, (_, tpot_s) in answered]
        ttfts = [
            ttft_s / row.ttft_s
            for row, (ttft_s, _) in answered
            if row.concurrency <= MAX_TTFT_CONCURRENCY and row.least_share < 1
        ]
        steps = [ratio for *_, ratio in calibration_ratios(calibrations, constants)]
        weighted = [softened(tpots), TTFT_WEIGHT * softened(ttfts), CALIBRATION_WEIGHT * softened(steps)]
        return np.concatenate([*weighted, PULL_OF_GUESS * logs])

    return constants_at(least_squares(errors, len(NAMES), ROUNDS))


def write_constants(constants):
    tables = msgspec.to_builtins(constants)
    rounded = {table: {name: float(f"{value:.3g}") for name, value in tables[table].items()} for table in tables}
    CONSTANTS_FILE.write_text(f"# Written by benchmarks/fit_constants.py.\n\n{tomli_w.dumps(rounded)}")


def print_calibration_errors(folder, constants):
    errors = {}
    for card, kind, ratio in calibration_ratios(calibrations_in(folder), constants):
        errors.setdefault(f"{card} calibration, {kind}", []).append(ratio - 1)
    for name, own in errors.items():
        print(f"{name}: from {min(own):+.0%} to {max(own):+.0%}")


def main(folder):
    rows = read_rows(folder)
    constants = fit(rows, folder)
    write_constants(constants)
    print("By the formula, on the rows that were fitted. serving_accuracy.py simulates rows that were left out.")
    print_errors(rows, answers_at(rows, constants))
    print_calibration_errors(folder, constants)


if __name__ == "__main__":
    main(sys.argv[1])
