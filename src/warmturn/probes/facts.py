"""What a measurement holds for, and whether two of them hold for the same."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from warmturn.cost.dtypes import element_bytes_of

Count = Annotated[int, Meta(ge=1, le=2**40)]

_HUB_SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")


class WorkerFacts(Struct, frozen=True, kw_only=True):
    """A worker's settings as it reports them. What it does not report is null."""

    engine: str | None
    served_model_name: str
    model_path: str | None = None
    hardware: str | None = None
    tp_size: Count | None = None
    # `auto` is one of the two 16-bit types.
    dtype: str | None = None
    # `none` for weights that are not quantised.
    quantization: str | None = None
    # `auto` is the same as `dtype`.
    kv_cache_dtype: str | None = None
    capacity_tokens: Count | None = None
    context_tokens: Count | None = None
    block_tokens: Count | None = None
    max_step_tokens: Count | None = None
    # vLLM's --enforce-eager.
    is_eager: bool | None = None
    has_async_scheduling: bool | None = None

    @property
    def model(self) -> str:
        return self.model_path or self.served_model_name

    @property
    def dtype_bytes(self) -> int | None:
        return 2 if self.dtype == "auto" else element_bytes_of(self.dtype or "")

    @property
    def kv_element_bytes(self) -> int | None:
        return self.dtype_bytes if self.kv_cache_dtype == "auto" else element_bytes_of(self.kv_cache_dtype or "")


def hub_name_of(model_path: str) -> str:
    """A folder in Hugging Face's cache stands for the repository that it came from."""
    found = _HUB_SNAPSHOT.search(model_path)
    return f"{found[1]}/{found[2]}" if found else model_path


def short_name_of(model_path: str) -> str:
    """Machines keep one model in different folders, so only the last part of a path is compared."""
    return hub_name_of(model_path).rstrip("/").rpartition("/")[2].lower()


def _device(facts: WorkerFacts) -> str | None:
    """Workers that share a machine divide its cores, so their number is left out."""
    return "CPU" if facts.hardware and "CPU" in facts.hardware else facts.hardware


def _kv_type(facts: WorkerFacts) -> str | None:
    if facts.kv_element_bytes:
        return f"{8 * facts.kv_element_bytes}-bit"
    return None if facts.kv_cache_dtype == "auto" else facts.kv_cache_dtype


_ASPECTS: dict[str, Callable[[WorkerFacts], object]] = {
    "engine": lambda facts: facts.engine,
    "device": _device,
    "hardware": lambda facts: facts.hardware,
    "TP size": lambda facts: facts.tp_size,
    "data type": lambda facts: facts.dtype_bytes and f"{8 * facts.dtype_bytes}-bit",
    "quantisation": lambda facts: facts.quantization,
    "KV type": _kv_type,
    "chunk size": lambda facts: facts.max_step_tokens,
    "--enforce-eager": lambda facts: facts.is_eager,
    "context length": lambda facts: facts.context_tokens,
}
TYPES = ("data type", "quantisation", "KV type")
EVERY_ASPECT = tuple(_ASPECTS)


def first_difference(one: WorkerFacts, other: WorkerFacts, aspects: Sequence[str]) -> str | None:
    """Describes how two workers differ in their model, or else in one of these aspects that both report."""
    if not _is_same_model(one, other):
        return f"model: {one.model} against {other.model}"
    for aspect in aspects:
        values = [_ASPECTS[aspect](facts) for facts in (one, other)]
        if None not in values and values[0] != values[1]:
            return f"{aspect}: {values[0]} against {values[1]}"
    # One that does not report its data type still shows that its cache is not an 8-bit one.
    kv_types = {one.kv_cache_dtype, other.kv_cache_dtype}
    if "KV type" in aspects and "auto" in kv_types and 1 in (one.kv_element_bytes, other.kv_element_bytes):
        return f"KV type: {one.kv_cache_dtype} against {other.kv_cache_dtype}"
    return None


def _is_same_model(one: WorkerFacts, other: WorkerFacts) -> bool:
    if one.model_path and other.model_path:
        return short_name_of(one.model_path) == short_name_of(other.model_path)
    names = [{short_name_of(facts.model), short_name_of(facts.served_model_name)} for facts in (one, other)]
    return bool(names[0] & names[1])
