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
    "shares": {"weights": 0.9, "kv": 0.85, "matmul": 0.65, "attention": 0.55, "link": 0.65, "narrow": 0.75}
    | {"narrow_kv": 0.8, "memory_falloff": 0.15, "compute_falloff": 0.17},
    "overheads": {"block_s": 10e-6, "latent_s": 15e-6, "index_s": 50e-6, "recurrent_s": 20e-6, "experts_s": 20e-6}
    | {"quantised_s": 6e-6, "all_reduce_s": 4e-6, "prefill_block_s": 200e-6, "sequence_s": 15e-6, "request_s": 6e-3}
    | {"prompt_token_s": 0.9e-6, "admitted_token_s": 0.4e-6, "hidden_passes": 8.0, "expert_passes": 4.0}
    | {"expert_speed": 0.6, "expert_spread": 0.8, "expert_imbalance": 1.1},
    "sglang": {"prefill_launch": 4.0, "block": 1.0, "sequence": 1.0},
}
NAMES = [(table, name) for table, values in GUESSES.items() for name in values]
PULL_OF_GUESS = 0.2
# Some rows are saturated or odd, so an error counts less and less past this.
USUAL_ERROR = 0.1
TTFT_WEIGHT, CALIBRATION_WEIGHT = 0.35, 2.0
# Past these, a TTFT is mostly the run's first queue, and the folder's calibrated decodes overlap their prefills.
MOST_TTFT_CONCURRENCY, MOST_DECODE_CONTEXT = 8, 8192
ROUNDS = 20


def constants_at(logs):
    tables = {table: {} for table in GUESSES}
    for (table, name), log in zip(NAMES, logs, strict=True):
        tables[table][name] = float(GUESSES[table][name] * np.exp(log))
    return msgspec.convert(tables, Constants)


@cache
def estimate_of(deployment):
    types = DataTypes(quantization=deployment.quantization, kv_cache_dtype=deployment.kv_cache_dtype)
    server = ServerConfig(
        engine=deployment.engine,
        types=types,
        tp_size=deployment.tp_size,
        has_expert_parallel=deployment.has_expert_parallel,
    )
    return Estimate.of(find_config(deployment.model_path), deployment.model_path, cpu(1), server)


def profile_at(estimate, card, constants):
    hardware = achieved(bundled_cards()[card], estimate.server.engine, constants)
    try:
        return Estimate(estimate.model, estimate.widths, hardware, estimate.server).profile("")
    except UsageError:
        return None


def closed_loop(row, profile):
    """TTFT and TPOT in a formula, which is a thousand times as quick as a simulation."""
    times, mean_share = profile.step_times, (1 + row.least_share) / 2
    prompt, answer = round(mean_share * row.input_tokens), mean_share * row.output_tokens
    request_bytes = (prompt + answer / 2) * profile.kv_bytes_per_token * profile.kv_copies + 2 * profile.state_bytes
    batch = max(1, min(row.concurrency, int(profile.cache_bytes / request_bytes)))
    context = round(prompt + answer / 2)
    decode_s = decode_seconds(times, batch, batch * context)
    if row.deployment.engine == "vllm":
        # The decodes' own attention is in both steps.
        prefill_s = step_seconds(times, [(0, prompt), (0, batch)], prompt, decode_s)
        added_s = prefill_s - decode_seconds(times, batch, 0)
    elif row.least_share < 1:
        prefill_s = added_s = step_seconds(times, [(0, prompt)], prompt, decode_s)
    else:
        # Requests of one length go in waves: all are prefilled together, and the mean one waits for half of them.
        together = max(1, min(batch, STEP_TOKENS // prompt))
        prefill_s = step_seconds(times, [(0, prompt)] * together)
        added_s = prefill_s / together / 2
    ttft_s = intake_seconds(times, prompt) + decode_s + prefill_s * (1 + (batch - 1) / 20)
    return ttft_s, decode_s + (batch - 1) * added_s / answer


def answers_at(rows, constants):
    deployments = {row.deployment for row in rows}
    profiles = {each: profile_at(estimate_of(each), each.card, constants) for each in deployments}
    return [profiles[row.deployment] and closed_loop(row, profiles[row.deployment]) for row in rows]


def calibrations_in(folder):
    files = [(card, Path(folder) / f"{card}-vllm.json", MOST_DECODE_CONTEXT) for card in ("h100", "h200")]
    for card, file, most_context in [*files, ("h200", OWN_CALIBRATION, math.inf)]:
        measured = load_profile(file)
        points = [each for each in measured.points if each.kind != "decode" or each.cached_tokens <= most_context]
        yield card, Estimate.of(find_config(measured.model), measured.model, cpu(1), ServerConfig()), points
    points = [Point(kind="prefill", cached_tokens=0, new_tokens=n, measured_s=s) for n, s in H20_PREFILLS_S.items()]
    yield "h20", Estimate.of(find_config(AGENT_MODEL), AGENT_MODEL, cpu(1), ServerConfig()), points


def calibration_ratios(calibrations, constants):
    for card, estimate, points in calibrations:
        times = profile_at(estimate, card, constants).step_times
        yield from ((card, each.kind, predict_s(times, each, STEP_TOKENS) / each.measured_s) for each in points)


def softened(ratios):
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
            if row.concurrency <= MOST_TTFT_CONCURRENCY and row.least_share < 1
        ]
        steps = [ratio for *_, ratio in calibration_ratios(calibrations, constants)]
        weighted = [softened(tpots), TTFT_WEIGHT * softened(ttfts), CALIBRATION_WEIGHT * softened(steps)]
        return np.concatenate([*weighted, PULL_OF_GUESS * logs])

    return constants_at(least_squares(errors, len(NAMES), ROUNDS))


def main(folder):
    rows = read_rows(folder)
    constants = fit(rows, folder)
    tables = msgspec.to_builtins(constants)
    rounded = {table: {name: float(f"{value:.3g}") for name, value in tables[table].items()} for table in tables}
    CONSTANTS_FILE.write_text(f"# Written by benchmarks/fit_constants.py.\n\n{tomli_w.dumps(rounded)}")
    print("By the formula, on the rows that were fitted. serving_accuracy.py simulates rows that were left out.")
    print_errors(rows, answers_at(rows, constants))
    ratios = list(calibration_ratios(calibrations_in(folder), constants))
    for card, kind in dict.fromkeys((card, kind) for card, kind, _ in ratios):
        own = [ratio - 1 for *key, ratio in ratios if key == [card, kind]]
        print(f"{card} calibration, {kind}: from {min(own):+.0%} to {max(own):+.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
