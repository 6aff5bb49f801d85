"""The models behind one address, and which of them a request means."""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.prompts import text_in
from warmturn.gateway.settings import ServingSettings
from warmturn.routing.config import RouterConfig
from warmturn.wire.errors import ApiError

log = logging.getLogger(__name__)

# About as long as a large model takes to be scheduled and loaded.
_AWAITED_S = 900.0
_MAX_GONE_NAMES = 10_000
_LONGEST_NAME = 1024


class ModelPools:
    def __init__(self, config: RouterConfig, settings: ServingSettings) -> None:
        # Servers from the router's start that have never answered. They may have any model.
        self.silent_servers: set[str] = set()
        self._config = config
        self._probe_interval_s = settings.health_interval_s
        self._aliases = settings.aliases
        self._pools: dict[str, ModelPool] = {}
        self._by_name: dict[str, ModelPool] = {}
        # When each name lost its last worker. It is kept, lest another model's workers answer for it.
        self._gone_s: OrderedDict[str, float] = OrderedDict()
        self._started_s = time.monotonic()

    def __iter__(self) -> Iterator[ModelPool]:
        return iter(self._pools.values())

    def named(self, name: str) -> ModelPool | None:
        """By any name that its workers list."""
        return self._by_name.get(name)

    def servable(self) -> frozenset[str]:
        """The models that have a worker up."""
        return frozenset(pool.name for pool in self if pool.can_serve)

    def pool_of(self, model: str) -> ModelPool:
        """For a worker that is about to join it."""
        if model not in self._pools:
            self._pools[model] = ModelPool(model, self._config, self._probe_interval_s)
            log.info("serving the model %s", model)
        return self._pools[model]

    def note_change(self, pool: ModelPool) -> None:
        """Of its workers, or of their names. A pool goes with its last worker."""
        had_names = pool.names
        pool.sum_up_workers()
        if not pool.workers:
            del self._pools[pool.name]
            log.warning("the model %s has no worker left", pool.name)
            self._gone_s.update(dict.fromkeys(had_names, time.monotonic()))
            while len(self._gone_s) > _MAX_GONE_NAMES:
                self._gone_s.popitem(last=False)
        # Where models share a name, every router must give it to the same one.
        last_first = sorted(self._pools.items(), reverse=True)
        self._by_name = {name: each for _, each in last_first for name in each.names} | self._pools
        for name in pool.names & self._by_name.keys():
            self._gone_s.pop(name, None)

    def choose(self, body: RequestBody, implied: ModelPool | None = None) -> ModelPool:
        """An alias in the body is replaced. `implied` is for a request that names no model."""
        asked = text_in(body.fields, "model") or ""
        if pool := self._by_name.get(asked):
            return pool
        if pool := self._pool_of_adapter(asked, body) or (None if asked else implied):
            return pool
        if target := self.alias_target(asked):
            body.set("model", target)
            if pool := self._by_name.get(target):
                return pool
            raise _no_worker(target)
        return self._pool_for_unlisted(asked)

    def alias_target(self, name: str) -> str | None:
        """A model that has gone keeps its name, even from an alias for every name."""
        if len(name) > _LONGEST_NAME or name in self._gone_s:
            return None
        return next((target for pattern, target in self._aliases if fnmatchcase(name, pattern)), None)

    def not_served(self, name: str) -> ApiError:
        """Agents retry a 503 and give up at a 404, so it is the former while the model may come."""
        since_s = self._gone_s.get(name, self._started_s if self.silent_servers else None)
        if not self._pools or (since_s is not None and time.monotonic() - since_s < _AWAITED_S):
            return _no_worker(name)
        message = f"The model `{_shown(name)}` does not exist; this router serves {self._listing()}"
        return ApiError(message, status=404, param="model", code="model_not_found")

    def _pool_of_adapter(self, asked: str, body: RequestBody) -> ModelPool | None:
        """SGLang also takes `base:adapter`, and a field of its own."""
        base, _, adapter = asked.partition(":")
        if adapter and base in self._pools:
            return self._pools[base]
        named = adapter or text_in(body.fields, "lora_path")
        return next((pool for pool in self if named in pool.adapters), None)

    def _pool_for_unlisted(self, asked: str) -> ModelPool:
        if not asked and len(self._pools) > 1:
            raise ApiError(f"Name a model: this router serves {self._listing()}", param="model")
        if len(self._pools) != 1 or asked in self._gone_s:
            raise self.not_served(asked)
        (only,) = self
        if asked and not only.takes_any_name and (refusal := self.not_served(asked)).status == 503:
            raise refusal
        # Its engine decides. SGLang takes any name, and vLLM may load an adapter when it is first asked for.
        return only

    def _listing(self) -> str:
        return ", ".join(f"`{name}`" for name in sorted(self._pools))


def _no_worker(name: str) -> ApiError:
    which = f"that serves `{_shown(name)}`" if name else "that could answer"
    return ApiError(f"The request cannot be served: no worker {which} is up", status=503)


def _shown(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
