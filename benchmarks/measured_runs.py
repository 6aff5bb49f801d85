"""Measured runs of one vLLM or SGLang server under a closed loop, from a folder that docs/benchmarks.md describes."""

import csv
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from warmturn.cost.configs import find_config
from warmturn.cost.quantization import quantization_of

FOLDS = 3


@dataclass(frozen=True)
class Deployment:
    model_path: str
    card: str
    engine: str
    weights: str
    tp_size: int
    has_expert_parallel: bool

    @property
    def quantization(self):
        """The server's flag. The rows say which width ran, whatever the model's own checkpoint has."""
        declared = quantization_of(find_config(self.model_path))
        flag, bits = {"bf16": (None, 16), "fp8": ("fp8", 8), "fp4": ("modelopt_fp4", 4)}[self.weights]
        return None if declared and declared.bits == bits else flag

    @property
    def kv_cache_dtype(self):
        """Assumed: the rows do not say."""
        return "auto" if self.weights == "bf16" else "fp8"


@dataclass(frozen=True)
class Row:
    deployment: Deployment
    input_tokens: int
    output_tokens: int
    # Each length is drawn from this share of the stated one, up to all of it.
    least_share: float
    concurrency: int
    ttft_s: float
    tpot_s: float

    @property
    def model(self):
        return Path(self.deployment.model_path).name.partition("--")[2]

    @property
    def fold(self):
        """A series is a deployment with one pair of lengths, and is never divided."""
        _, *deployment = vars(self.deployment).values()
        return zlib.crc32(repr((self.model, *deployment, self.input_tokens, self.output_tokens)).encode()) % FOLDS


def read_rows(folder):
    with (Path(folder) / "serving.csv").open(newline="") as file:
        return [_row(Path(folder), fields) for fields in csv.DictReader(file)]


def _row(folder, fields):
    deployment = Deployment(
        model_path=str(folder / "configs" / fields["model"]),
        card=fields["card"],
        engine=fields["engine"],
        weights=fields["weights"],
        tp_size=int(fields["tp_size"]),
        has_expert_parallel=fields["expert_parallel"] == "1",
    )
    return Row(
        deployment=deployment,
        input_tokens=int(fields["input_tokens"]),
        output_tokens=int(fields["output_tokens"]),
        least_share=0.8 if fields["source"] == "inferencex" else 1.0,
        concurrency=int(fields["concurrency"]),
        ttft_s=float(fields["ttft_ms"]) / 1000,
        tpot_s=float(fields["tpot_ms"]) / 1000,
    )


def errors_by(group_of, rows, answers):
    """For each group its count of rows, and TTFT's and TPOT's errors in those answered. A refused one has None."""
    for name in sorted(set(map(group_of, rows))):
        own = [(row, answer) for row, answer in zip(rows, answers, strict=True) if group_of(row) == name]
        errors = np.array([np.divide(answer, (row.ttft_s, row.tpot_s)) - 1 for row, answer in own if answer])
        yield name, len(own), *errors.reshape(-1, 2).T


def card_and_engine(row):
    return f"{row.deployment.card} {row.deployment.engine}"


def print_errors(rows, answers):
    print(f"{'':24}  rows  answered  TPOT p50   p90  bias  TTFT p50   p90  bias")
    for group_of in (lambda row: "all", lambda row: row.deployment.engine, card_and_engine, lambda row: row.model):
        for name, count, ttfts, tpots in errors_by(group_of, rows, answers):
            figures = [(*np.percentile(abs(each), (50, 90)), np.median(each)) for each in (tpots, ttfts) if len(each)]
            cells = "".join(f"{median:10.0%}{high:6.0%}{bias:+6.0%}" for median, high, bias in figures)
            print(f"{name:24}{count:6}{len(tpots):10}{cells}", flush=True)
