"""`simulate` against measured runs, each with constants that were fitted without its series, or without its model.

python benchmarks/serving_accuracy.py MEASURED [series|model] [FOLD...]

A run over all series writes the errors that `plan` quotes into the package.
"""

import random
import statistics
import sys
from unittest import mock

import numpy as np
import tomli_w
from fit_constants import fit
from measured_runs import card_and_engine, errors_by, print_errors, read_rows

from warmturn.api import Trace, UsageError, simulate
from warmturn.cost import hardware
from warmturn.cost.trust import ERRORS_FILE
from warmturn.trace.model import TraceRequest

# InferenceX's. Fewer are simulated at a high concurrency, so that the run's start counts for more in those TTFTs.
REQUESTS_PER_CLIENT, MOST_REQUESTS = 10, 1280


def trace_of(row):
    generator = random.Random(0)

    def drawn(tokens):
        return generator.randint(round(row.least_share * tokens), tokens)

    requests = [
        TraceRequest(
            request_id=str(index),
            session_id=str(index),
            turn=1,
            arrival_s=0.0,
            input_length=drawn(row.input_tokens),
            output_length=drawn(row.output_tokens),
        )
        for index in range(min(REQUESTS_PER_CLIENT * row.concurrency, MOST_REQUESTS))
    ]
    return Trace(requests, has_common_clock=True, prefers_think_time=False)


def server_arguments(deployment):
    words = ["--quantization", deployment.quantization] if deployment.quantization else []
    if deployment.has_expert_parallel:
        words += ["--enable-expert-parallel"] if deployment.engine == "vllm" else ["--ep-size", deployment.tp_size]
    return " ".join(map(str, words))


def simulated(row):
    """Mean TTFT and TPOT."""
    deployment = row.deployment
    try:
        run = simulate(
            trace_of(row),
            model_path=deployment.model_path,
            hardware=deployment.card,
            engine=deployment.engine,
            kv_cache_dtype=deployment.kv_cache_dtype,
            direct_workers=1,
            direct_tp_size=deployment.tp_size,
            extra_server_args=server_arguments(deployment),
            pace=False,
            concurrency_limit=row.concurrency,
        )
    except UsageError as error:
        print(f"Refused: {error}", file=sys.stderr)
        return None
    answered = [record for record in run.records if record.tpot_s]
    if not answered:
        return None
    return statistics.fmean(each.ttft_s for each in answered), statistics.fmean(each.tpot_s for each in answered)


def write_errors(rows, answers):
    tables = {}
    for name, _, ttfts, tpots in errors_by(card_and_engine, rows, answers):
        card, engine = name.split()
        figures = {
            f"{figure}_p{rank}": round(float(np.percentile(abs(errors), rank)), 2)
            for figure, errors in (("tpot", tpots), ("ttft", ttfts))
            for rank in (50, 90)
        }
        tables.setdefault(card, {})[engine] = {"rows": len(tpots)} | figures
    ERRORS_FILE.write_text(f"# Written by benchmarks/serving_accuracy.py.\n\n{tomli_w.dumps(tables)}")


def main(folder, left_out="series", *folds):
    rows, tried, answers = read_rows(folder), [], []
    fold_of = (lambda row: str(row.fold)) if left_out == "series" else (lambda row: row.model)
    for fold in folds or sorted(set(map(fold_of, rows))):
        constants = fit([row for row in rows if fold_of(row) != fold], folder)
        own = [row for row in rows if fold_of(row) == fold]
        with mock.patch.object(hardware, "bundled_constants", return_value=constants):
            answers += map(simulated, own)
        tried += own
    print("Target: 95% answered, and TPOT within 12% at p50 and 35% at p90")
    print_errors(tried, answers)
    if left_out == "series" and not folds:
        write_errors(tried, answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
