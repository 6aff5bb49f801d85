"""The models that may be asked for although no worker lists them just now. No other model may answer for one.

A request can reach a model that it does not name in two ways: through an alias, or because SGLang takes any name.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable
from math import inf

from warmturn.gateway.settings import ServingSettings

LONGEST_NAME = 1024

# About as long as a large model takes to be scheduled and loaded.
_AWAITED_S = 900.0
_MAX_NAMES = 10_000


class ExpectedModels:
    def __init__(self, settings: ServingSettings) -> None:
        self.declared = frozenset(settings.expect_model)
        # Servers that have yet to say which model they have.
        self.silent_servers: set[str] = set()
        # The same for one that has no address yet: a host name that has never resolved, or a pod that is pending.
        self.has_unaddressed_server = False
        self._configured = self.declared | {target for _, target in settings.aliases}
        # When a worker, a pod or another router last named each.
        self._seen_s: OrderedDict[str, float] = OrderedDict()
        # Names that a catch-all took while every server was known, such as `default`.
        self._caught_names: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, name: str) -> bool:
        return any(map(self.has_exactly, _with_base(name)))

    def has_exactly(self, name: str) -> bool:
        return name in self._configured or name in self._seen_s

    def is_awaited(self, name: str) -> bool:
        """Whether a worker is still likely to come."""
        oldest_s = time.monotonic() - _AWAITED_S
        return any(each in self._configured or self._seen_s.get(each, -inf) > oldest_s for each in _with_base(name))

    def may_be_loading(self, name: str) -> bool:
        """Whether a server that has yet to answer may have it.

        Not if the operator has listed the models. And names that are in use must outlast a rollout or a scale-up.
        """
        if self.declared or name in self._caught_names:
            return False
        return bool(self.silent_servers) or self.has_unaddressed_server

    def catch(self, name: str) -> bool:
        """Whether a catch-all may take a name that no worker lists. One that it takes is remembered."""
        if name in self or self.may_be_loading(name):
            return False
        if name not in self._caught_names and len(name) <= LONGEST_NAME:
            self._caught_names[name] = None
            if len(self._caught_names) > _MAX_NAMES:
                self._caught_names.popitem(last=False)
        return True

    def note_seen(self, names: Iterable[str], age_s: float = 0.0) -> None:
        """With an infinite age they are kept from other models, and not awaited."""
        seen_s = time.monotonic() - age_s
        for name in names:
            self._seen_s[name] = max(seen_s, self._seen_s.pop(name, -inf))
        while len(self._seen_s) > _MAX_NAMES:
            self._seen_s.popitem(last=False)

    def ages_s(self) -> dict[str, float]:
        """How long ago each was seen, for other routers."""
        now_s = time.monotonic()
        return {name: now_s - seen_s for name, seen_s in self._seen_s.items() if seen_s > -inf}


def _with_base(name: str) -> tuple[str, str]:
    """SGLang names an adapter as `base:adapter`."""
    return name, name.partition(":")[0]
