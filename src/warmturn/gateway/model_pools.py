"""The models behind one address, and which of them a request means."""

import logging
from collections.abc import Iterator
from fnmatch import fnmatchcase
from math import inf

from warmturn.gateway.bodies import RequestBody
from warmturn.gateway.expected_models import LONGEST_NAME, ExpectedModels
from warmturn.gateway.model_pool import ModelPool
from warmturn.gateway.settings import ServingSettings
from warmturn.routing.config import RouterConfig
from warmturn.wire.bodies import text_in
from warmturn.wire.errors import ApiError

log = logging.getLogger(__name__)


class ModelPools:
    def __init__(self, config: RouterConfig, settings: ServingSettings) -> None:
        self.expected = ExpectedModels(settings)
        self._config = config
        self._probe_interval_s = settings.health_interval_s
        self._aliases = settings.aliases
        # By base model, and by every name that a worker lists.
        self._pools: dict[str, ModelPool] = {}
        self._by_name: dict[str, ModelPool] = {}

    def __iter__(self) -> Iterator[ModelPool]:
        return iter(self._pools.values())

    def named(self, name: str) -> ModelPool | None:
        """The pool with a worker that lists this name."""
        return self._by_name.get(name)

    def servable(self) -> frozenset[str]:
        """The models that have a worker up."""
        return frozenset(pool.name for pool in self if pool.can_serve)

    def pool_of(self, model: str) -> ModelPool:
        """Creates the pool if need be, for a worker that is about to join it."""
        if model not in self._pools:
            self._pools[model] = ModelPool(model, self._config, self._probe_interval_s)
            log.info("serving the model %s", model)
        return self._pools[model]

    def note_change(self, pool: ModelPool) -> None:
        """The pool's workers have changed, or their names have. A pool goes with its last worker."""
        old_names = pool.names
        pool.refresh()
        if not pool.workers:
            del self._pools[pool.name]
            log.warning("the model %s has no worker left", pool.name)
            self.expected.note_seen(old_names)
        elif pool.takes_any_name:
            self.expected.note_seen(old_names - pool.names)
        else:
            # Its engine is still asked for an adapter that has gone, since it may load that on demand.
            self.expected.note_seen(old_names - pool.names, age_s=inf)
        self._index_names()

    def choose(self, body: RequestBody, implied: ModelPool | None = None) -> ModelPool:
        """An alias in the body is replaced. `implied` is for a request that names no model."""
        asked = text_in(body.fields, "model") or ""
        if pool := self._by_name.get(asked) or self._pool_of_adapter(asked, body):
            return pool
        if implied and not asked:
            return implied
        if target := self.alias_target(asked):
            body.set("model", target)
            if target not in self._by_name:
                raise _no_worker(target)
            return self._by_name[target]
        if not asked:
            return self._only_pool()
        return self._pool_for_unlisted(asked)

    def alias_target(self, name: str) -> str | None:
        if len(name) > LONGEST_NAME:
            return None
        for pattern, target in self._aliases:
            if fnmatchcase(name, pattern) and self._may_replace(name, pattern):
                return target
        return None

    def not_served(self, name: str) -> ApiError:
        """Agents retry a 503 and give up at a 404, so it is the former while the model may come."""
        if not self._pools or self.expected.is_awaited(name):
            return _no_worker(name)
        if self.expected.may_be_loading(name):
            return ApiError(
                f"No worker lists `{_shown(name)}`, but one has yet to say which model it has. "
                "A router that is given every model with --expect-model does not wait for that",
                status=503,
            )
        message = f"The model `{_shown(name)}` does not exist; this router serves {self._listing()}"
        return ApiError(message, status=404, param="model", code="model_not_found")

    def _index_names(self) -> None:
        # Every router must give a shared name to the same model: its own, or else the alphabetically first.
        self._by_name = dict(self._pools)
        for _, pool in sorted(self._pools.items()):
            for name in pool.names:
                self._by_name.setdefault(name, pool)

    def _may_replace(self, name: str, pattern: str) -> bool:
        """Only an alias that spells a model's name out takes the requests of that model."""
        if pattern == name or not name:
            return True
        if not pattern.strip("*"):
            return self.expected.catch(name)
        return name not in self.expected

    def _pool_of_adapter(self, asked: str, body: RequestBody) -> ModelPool | None:
        """SGLang also takes `base:adapter`, and a field of its own."""
        base, _, adapter = asked.partition(":")
        # A model's own name may have a colon too, as `qwen3:8b` has.
        if base in self._pools and not self.expected.has_exactly(asked):
            return self._pools[base]
        adapter = adapter or text_in(body.fields, "lora_path") or ""
        pool = next((each for each in self if adapter in each.adapters), None)
        if pool and asked and not self.expected.catch(asked):
            return None
        return pool

    def _only_pool(self) -> ModelPool:
        """For a request that names no model."""
        if len(self._models()) > 1:
            raise ApiError(f"Name a model: this router serves {self._listing()}", param="model")
        if not self._pools:
            raise _no_worker("")
        (only,) = self
        return only

    def _pool_for_unlisted(self, asked: str) -> ModelPool:
        """A lone model's engine decides. SGLang takes any name, and vLLM may load an adapter on demand."""
        if len(self._pools) == 1:
            (only,) = self
            if self.expected.catch(asked):
                return only
            may_yet_come = self.expected.is_awaited(asked) or self.expected.may_be_loading(asked)
            if not (only.takes_any_name or may_yet_come):
                return only
        raise self.not_served(asked)

    def _models(self) -> list[str]:
        absent = self.expected.declared - self._by_name.keys()
        return sorted([*self._pools, *absent])

    def _listing(self) -> str:
        return ", ".join(f"`{name}`" for name in self._models())


def _no_worker(name: str) -> ApiError:
    which = f"that serves `{_shown(name)}`" if name else "that could answer"
    return ApiError(f"The request cannot be served: no worker {which} is up", status=503)


def _shown(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}..."
