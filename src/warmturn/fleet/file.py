"""A fleet file: TOML whose keys are the flags' names, with a `[[hosts]]` table for each machine."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
import tomli_w

from warmturn.common.errors import UsageError, changed_flags, require
from warmturn.common.files import write_whole
from warmturn.common.network import ALL_ADDRESSES
from warmturn.common.toml_files import read_toml
from warmturn.cost.lookup import find_card, is_calibration, is_file, load_calibration
from warmturn.fleet.idle_flags import require_every_flag_used
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import ROLES, EngineSettings, FleetSettings
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings

FORMAT_VERSION = 1
MAX_HOSTS = 4096

_GROUPS = (ModelSettings, EngineSettings, RoutingSettings, FleetSettings)
_TYPES = {group: get_type_hints(group) for group in _GROUPS}
_OWN_TYPES = {"format_version": int, "hosts": list[dict[str, Any]]}
_HOSTS_HEADER = re.compile(r"\s*\[\[\s*hosts\s*\]\]", re.IGNORECASE)
# A fleet is planned for these, so its file states them even at their defaults.
_ALWAYS_WRITTEN = ("--engine", "--model-path", "--dtype", "--kv-cache-dtype")


def describe_fleet(
    path: Path | None,
    model: ModelSettings,
    engine: EngineSettings,
    host: FleetSettings,
    routing: RoutingSettings,
    usual_mechanisms: Sequence[Mechanism] = (Mechanism.KVCACHE_CENTRIC,),
    is_simulated: bool = False,
) -> Fleet:
    """From the flags, or from a file in their place. A file may hold more than one mechanism uses."""
    if path is None:
        fleet = Fleet(hosts=(host,), model=model, engine=engine, routing=routing, is_simulated=is_simulated)
        require_every_flag_used(fleet, routing.mechanisms() or usual_mechanisms)
        return fleet
    modelled: dict[str, Any] = {
        name: getattr(model, name) for name in ("hardware", "link_gb_per_s") if getattr(model, name)
    }
    for flag in (*changed_flags(model), *changed_flags(engine), *changed_flags(host)):
        is_modelled = _field(flag) in modelled or flag == "--disk-gb-per-s"
        require(is_simulated and is_modelled, f"--fleet takes the place of {flag}: put that in {path}")
    if not is_simulated:
        return load_fleet(path).routed_by(routing)
    fleet = _read_fleet(path).routed_by(routing)
    if fleet.model.hardware and model.hardware and fleet.model.engine != "timed":
        _require_same_device(path, fleet.model.hardware, model.hardware)
    engine = replace(fleet.engine, disk_gb_per_s=engine.disk_gb_per_s or fleet.engine.disk_gb_per_s)
    return replace(fleet, model=replace(fleet.model, **modelled), engine=engine, is_simulated=True)


def load_fleet(path: Path) -> Fleet:
    """To launch it, or to route to it."""
    return _read_fleet(path).to_launch()


def _require_same_device(path: Path, planned: str, given: str) -> None:
    """A calibration may take the place of a bundled profile of the same card, or of one that has been moved."""
    if is_file(planned) and not Path(planned).exists():
        return
    planned_name = _device_name(planned)
    given_name = _device_name(given)
    # Some engines do not name their card, and the calibration then says so in its place.
    if "hardware" in given_name:
        return
    # A calibration has the driver's name for a card, such as NVIDIA H100 80GB HBM3.
    shorter, longer = sorted((set(re.findall(r"\w+", name.upper())) for name in (planned_name, given_name)), key=len)
    require(shorter <= longer, f"{path} holds for {planned_name}, and --hardware {given} is {given_name}: plan again")


def _device_name(hardware: str) -> str:
    return load_calibration(hardware).hardware if is_calibration(hardware) else find_card(hardware).name


def _read_fleet(path: Path) -> Fleet:
    text, document = read_toml(path, "a fleet file")
    require(bool(document), f"{path} describes no fleet: it has no keys")
    return _Reader(path, text).fleet(document)


def write_fleet(fleet: Fleet, path: Path) -> None:
    document: dict[str, Any] = {"format-version": FORMAT_VERSION} | _keys_of(fleet.model) | _keys_of(fleet.engine)
    tables = [_keys_of(host) for host in fleet.hosts]
    shared = {key: value for key, value in tables[0].items() if all(each.get(key) == value for each in tables)}
    own = []
    if len(tables) > 1:
        shared = {key: value for key, value in shared.items() if not key.endswith("-workers")}
        # In a table, a count that is left out is 0.
        implied = {f"{role}-workers": 0 for role in ROLES} | shared
        own = [{key: value for key, value in each.items() if implied.get(key) != value} for each in tables]
    document |= shared | _keys_of(fleet.routing)
    # Left to itself, the library would write short tables inline.
    text = "\n[[hosts]]\n".join(tomli_w.dumps(msgspec.to_builtins(part)) for part in (document, *own))
    write_whole(path, text.encode(), is_secret=fleet.has_secret)


def _keys_of(group: object) -> dict[str, Any]:
    stated = [flag for flag in _ALWAYS_WRITTEN if hasattr(group, _field(flag))]
    return {flag.removeprefix("--"): getattr(group, _field(flag)) for flag in (*stated, *changed_flags(group))}


class _Reader:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._lines = text.splitlines()
        self._table_starts = [0, *(index for index, line in enumerate(self._lines) if _HOSTS_HEADER.match(line))]

    def fleet(self, document: dict[str, Any]) -> Fleet:
        with self._blaming(0):
            version = next((value for key, value in document.items() if _field(key) == "format_version"), 1)
            require(
                version in (FORMAT_VERSION, str(FORMAT_VERSION)),
                f"--format-version is {version!r}, and this warmturn reads {FORMAT_VERSION}",
            )
            top = _typed(document, _OWN_TYPES | {name: kind for each in _GROUPS for name, kind in _TYPES[each].items()})
            model, engine, routing, shared = (
                {name: top[name] for name in top.keys() & _TYPES[each]} for each in _GROUPS
            )
            require("hosts" not in top or 0 < len(top["hosts"]) <= MAX_HOSTS, f"--hosts takes 1 to {MAX_HOSTS} tables")
            require(
                "hosts" not in top or "host" not in top, "--host belongs in each [[hosts]]; the router's is router-host"
            )
        hosts = [self._host(number, shared, table) for number, table in enumerate(top.get("hosts", ()), 1)]
        with self._blaming(0):
            for name in shared if hosts else ():
                role = name.partition("_")[0]
                has_use = role not in ROLES or any(host.worker_counts[ROLES.index(role)] for host in hosts)
                has_use |= name.endswith("_workers") or name == "direct_extra_server_args"
                require(has_use, f"--{name.replace('_', '-')} is for workers that this fleet lacks")
            addresses = [host.host for host in hosts]
            require(len(set(addresses)) == len(addresses), "two [[hosts]] have the same address")
            require(
                len(hosts) < 2 or ALL_ADDRESSES.isdisjoint(addresses),
                "each of several [[hosts]] needs the address that the others reach it at",
            )
            return Fleet(
                hosts=tuple(hosts) or (FleetSettings(**shared),),
                model=ModelSettings(**model),
                engine=EngineSettings(**engine),
                routing=RoutingSettings(**routing),
            )

    def _host(self, number: int, shared: dict[str, Any], table: dict[str, Any]) -> FleetSettings:
        """What stands above the hosts holds for each that has workers of that role."""
        with self._blaming(number):
            own = _typed(
                table, {name: kind for name, kind in _TYPES[FleetSettings].items() if not name.startswith("router")}
            )
            require("host" in own, "a [[hosts]] table needs its `host`")
            counts = {f"{role}_workers": (shared | own).get(f"{role}_workers", 0) for role in ROLES}
            absent = tuple(f"{role}_" for role in ROLES if not counts[f"{role}_workers"])
            inherited = {name: shared[name] for name in shared if not name.startswith(absent) or "direct_extra" in name}
            return FleetSettings(**inherited | counts | own)

    @contextmanager
    def _blaming(self, table_number: int) -> Iterator[None]:
        """Checks name flags. Here those are keys, each on some line of this table or of the top."""
        try:
            yield
        except UsageError as error:
            message = str(error)
            keys = [_field(key) for key in re.findall(r"--([\w-]+)", message)]
            found = (self._line_of(key, table) for key in keys for table in (table_number, 0))
            line = next(filter(None, found), self._table_starts[min(table_number, len(self._table_starts) - 1)] + 1)
            raise UsageError(f"{self._path}, line {line}: {re.sub(r'(?<![^ ])--(?=[a-z])', '', message)}") from error

    def _line_of(self, field: str, table_number: int) -> int | None:
        start, end, *_ = [*self._table_starts[table_number : table_number + 2], len(self._lines), len(self._lines)]
        numbered = enumerate(self._lines[start:end], start + 1)
        return next((number for number, line in numbered if _field(line.partition("=")[0]) == field), None)


def _field(key: str) -> str:
    return key.strip(" \t\"'[]-").lower().replace("-", "_")


def settings_from(options: dict[str, Any], *groups: type) -> list[Any]:
    """One of each group, from values that are named and typed as in a fleet file."""
    types = [get_type_hints(group) for group in groups]
    typed = _typed(options, {name: kind for each in types for name, kind in each.items()})
    return [
        group(**{name: typed[name] for name in typed.keys() & own}) for group, own in zip(groups, types, strict=True)
    ]


def _typed(table: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    typed = {}
    for key, value in table.items():
        field = _field(key)
        flag = "--" + field[:100].replace("_", "-").encode("unicode_escape").decode()
        require(field in types, f"{flag} is no key that belongs here; keys are named as the flags are")
        require(field not in typed, f"{flag} is given twice")
        try:
            typed[field] = msgspec.convert(_as_flag_takes_it(field, value, types[field]), types[field], strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{flag}: {error}") from error
    return typed


def _as_flag_takes_it(field: str, value: Any, kind: Any) -> Any:
    if field == "mechanism":
        return [each.strip().lower() if isinstance(each, str) else each for each in _listed(value)]
    if field.endswith(("_gpu_ids", "ib_device")):
        return ",".join(map(str, _listed(value)))
    if field.endswith(("_args", "_command")) and isinstance(value, list):
        return shlex.join(map(str, value))
    if field.endswith("_bytes") and type(value) is int:
        return str(value)
    is_choice = any(get_origin(each) is Literal for each in (kind, *get_args(kind))) or field == "device"
    is_choice |= field == "policy" and ":" not in str(value)
    return value.strip().lower() if is_choice and isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
