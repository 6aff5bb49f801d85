"""How fast the fleet prefills and fetches, learnt from the first tokens of turns that met no queue."""

import math
from typing import NamedTuple

import numpy as np

# A 30B model on an H100: for a request, a new token, a pair that attends, and a token from each place of `Fetched`.
_PRIOR_S = np.array([0.03, 16e-6, 1.8e-9, 4e-6, 4e-6, 2.5e-6, 16e-6])
_TERMS = len(_PRIOR_S)
# The fit follows about the last thousand observations, and the prior counts as this share of one.
_MEMORY = 0.999
_PRIOR_WEIGHT = 0.05
# A fit takes time, so observations are gathered for it: none at first, and up to so many later.
_MOST_UNFITTED_ROWS = 32
# The fleet's scale and the typical prompt are means over about so many turns.
_SCALE_MEMORY = 1000
_PROMPT_MEMORY = 1000
_MARGIN = 3
# Until speeds are learnt they are a GPU's, and the workers may be CPUs.
_UNLEARNT_MARGIN = 100


class Fetched(NamedTuple):
    """A turn's tokens, by where they came from."""

    from_peer: int = 0
    from_peer_host: int = 0
    from_host: int = 0
    from_disk: int = 0


class LatencyModel:
    def __init__(self) -> None:
        self._set_terms(_PRIOR_S)
        self._products = np.zeros((_TERMS, _TERMS))
        self._sums = np.zeros(_TERMS)
        self._unfitted_rows: list[tuple[float, ...]] = []
        self._observations = 0
        self._prompts = 0
        self._log_scale = 0.0
        self._typical_tokens = 0.0
        # The time to compute a typical prompt afresh.
        self.typical_prefill_s = 0.0

    @property
    def has_learnt(self) -> bool:
        return self._observations > 0

    def prefill_s(self, cached_tokens: int, new_tokens: int) -> float:
        return self._request_s + new_tokens * (self._token_s + self._pair_s * (cached_tokens + new_tokens / 2))

    def longest_prefill_s(self, tokens: int) -> float:
        """Returns a bound on a prefill's time: with nothing cached, and a wide margin."""
        return self.prefill_s(0, tokens) * (_MARGIN if self.has_learnt else _UNLEARNT_MARGIN)

    def pull_s(self, tokens: int, is_from_host: bool = False) -> float:
        return (self._host_pulled_s if is_from_host else self._pulled_s) * tokens

    def restore_s(self, tokens: int) -> float:
        return self._restored_s * tokens

    def disk_read_s(self, tokens: int) -> float:
        """This may take longer than computing the tokens. A worker reads its longest hit all the same."""
        return self._disk_read_s * tokens

    def note_prompt(self, tokens: int) -> None:
        self._prompts = min(self._prompts + 1, _PROMPT_MEMORY)
        self._typical_tokens += (tokens - self._typical_tokens) / self._prompts
        self.typical_prefill_s = self.prefill_s(0, round(self._typical_tokens))

    def observe(self, cached_tokens: int, new_tokens: int, fetched: Fetched, ttft_s: float) -> None:
        pairs = new_tokens * (cached_tokens + new_tokens / 2)
        self._unfitted_rows.append((1, new_tokens, pairs, *fetched, max(ttft_s, 1e-6)))
        if len(self._unfitted_rows) > min(self._observations // 4, _MOST_UNFITTED_ROWS):
            self._fit(np.array(self._unfitted_rows))
            self._unfitted_rows.clear()

    def _fit(self, rows: np.ndarray) -> None:
        """Least squares on relative errors, for multiples of the prior. What is not seen follows the fleet's scale."""
        terms_s = rows[:, :-1] * _PRIOR_S
        seen_s = rows[:, -1]
        count = len(rows)
        is_first = not self.has_learnt
        self._observations += count
        log_ratio = float(np.log(seen_s / terms_s.sum(1)).mean())
        self._log_scale += (log_ratio - self._log_scale) * count / min(self._observations, _SCALE_MEMORY)
        expected_s = rows[:, :-1] @ self._fitted_s
        # A turn that hit or missed against belief is then off by a factor of one at most, and cannot swamp the rest.
        sizes_s = seen_s if is_first else np.maximum(seen_s, expected_s / 2)
        shares = terms_s / sizes_s[:, None]
        scale = math.exp(self._log_scale)
        self._products = _MEMORY**count * self._products + shares.T @ shares
        self._sums = _MEMORY**count * self._sums + shares.T @ (seen_s / sizes_s)
        weight = _PRIOR_WEIGHT / scale**2
        multiples = np.linalg.solve(self._products + weight * np.eye(_TERMS), self._sums + weight * scale)
        self._set_terms(np.maximum(multiples, scale / 100) * _PRIOR_S)

    def _set_terms(self, fitted_s: np.ndarray) -> None:
        self._fitted_s = fitted_s
        terms_s: list[float] = fitted_s.tolist()
        self._request_s, self._token_s, self._pair_s = terms_s[:3]
        self._pulled_s, host_pulled_s, self._restored_s, self._disk_read_s = terms_s[3:]
        # Such a pull crosses both the link and a bus, and there may have been few to learn from.
        self._host_pulled_s = max(host_pulled_s, self._pulled_s, self._restored_s)
