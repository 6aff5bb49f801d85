"""A fleet file: TOML whose keys are the flags' names, with a `[[hosts]]` table for each machine."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from warmturn.common.errors import UsageError, flag_name, require
from warmturn.common.files import write_whole
from warmturn.common.flags import field_of, given_fields, refuse_all_but
from warmturn.common.network import ALL_ADDRESSES
from warmturn.common.toml_files import line_of, read_toml
from warmturn.cost.lookup import find_card, is_calibration, is_file, load_calibration
from warmturn.fleet.gpus import assign_gpus
from warmturn.fleet.model import Fleet
from warmturn.fleet.options import field_types, options_of, typed_options
from warmturn.fleet.settings import ROLES, EngineSettings, FleetSettings, missing_role_reason, role_fields
from warmturn.fleet.unused_flags import refuse_unused_flags
from warmturn.routing.config import Mechanism
from warmturn.routing.settings import RoutingSettings
from warmturn.worker.settings import ModelSettings

FORMAT_VERSION = 1
MAX_HOSTS = 4096
# How a calibration's name for its card starts, where the engine gave none.
UNNAMED_HARDWARE = "hardware that"

_TOP_TYPES = field_types(ModelSettings, EngineSettings, RoutingSettings, FleetSettings)
_TOP_TYPES |= {"format_version": int, "hosts": list[dict[str, Any]]}
# There is one router, so its address belongs above the hosts.
_HOST_TYPES = {
    name: kind for name, kind in field_types(FleetSettings).items() if name not in ("router_host", "router_port")
}
_DASHES_OF_FLAG = re.compile(r"(?<![^ ])--(?=[a-z])")
# A fleet is planned for these, so its file states them even at their defaults.
_ALWAYS_WRITTEN = ("engine", "model_path", "dtype", "kv_cache_dtype")
_COUNT_KEYS = [f"{role}-workers" for role in ROLES]


def describe_fleet(
    path: Path | None,
    model: ModelSettings,
    engine: EngineSettings,
    host: FleetSettings,
    routing: RoutingSettings,
    default_mechanisms: Sequence[Mechanism] = (Mechanism.KVCACHE_CENTRIC,),
    is_simulated: bool = False,
) -> Fleet:
    """From the flags, or from a file in their place. A file may hold more than one mechanism uses."""
    if path is None:
        fleet = Fleet(hosts=(host,), model=model, engine=engine, routing=routing, is_simulated=is_simulated)
        refuse_unused_flags(fleet, routing.mechanisms() or default_mechanisms)
        return fleet
    # A simulation may try the file's fleet on other hardware.
    allowed = ("hardware", "link_gb_per_s", "disk_gb_per_s") if is_simulated else ()
    for settings in (model, engine, host):
        refuse_all_but(settings, allowed, f"does not go with --fleet: put it in {path}")
    if not is_simulated:
        return load_fleet(path).routed_by(routing)
    fleet = _read_fleet(path).routed_by(routing)
    if fleet.model.hardware and model.hardware and fleet.model.engine != "timed":
        _require_same_device(path, fleet.model.hardware, model.hardware)
    model = replace(
        fleet.model,
        hardware=model.hardware or fleet.model.hardware,
        link_gb_per_s=model.link_gb_per_s or fleet.model.link_gb_per_s,
    )
    engine = replace(fleet.engine, disk_gb_per_s=engine.disk_gb_per_s or fleet.engine.disk_gb_per_s)
    return replace(fleet, model=model, engine=engine, is_simulated=True)


def load_fleet(path: Path) -> Fleet:
    """To launch it, or to route to it."""
    return _read_fleet(path).to_launch()


def _require_same_device(path: Path, planned: str, given: str) -> None:
    """A calibration may take the place of a bundled profile of the same card, or of one that has been moved."""
    if is_file(planned) and not Path(planned).exists():
        return
    planned_name = _device_name(planned)
    given_name = _device_name(given)
    if given_name.startswith(UNNAMED_HARDWARE):
        return
    # A calibration has the driver's name for a card, such as NVIDIA H100 80GB HBM3.
    planned_words = set(re.findall(r"\w+", planned_name.upper()))
    given_words = set(re.findall(r"\w+", given_name.upper()))
    is_same = planned_words <= given_words or given_words <= planned_words
    require(is_same, f"{path} holds for {planned_name}, and --hardware {given} is {given_name}: plan again")


def _device_name(hardware: str) -> str:
    return load_calibration(hardware).hardware if is_calibration(hardware) else find_card(hardware).name


def _read_fleet(path: Path) -> Fleet:
    text, document = read_toml(path, "a fleet file")
    require(bool(document), f"{path} describes no fleet, since it has no keys: give --fleet another file")
    with _naming_line(path, text):
        top = _checked_top(document)
        model = ModelSettings(**options_of(ModelSettings, top))
    shared = options_of(FleetSettings, top)
    hosts: dict[str, FleetSettings] = {}
    for number, table in enumerate(top.get("hosts", ()), 1):
        with _naming_line(path, text, number):
            host = _host_of(table, shared)
            # `Fleet` checks this too, but could not say which table is at fault.
            assign_gpus(host, model)
            _require_own_address(host, hosts, host_count=len(top["hosts"]))
        hosts[host.host] = host
    with _naming_line(path, text):
        if hosts:
            _refuse_options_of_missing_roles(hosts.values(), shared)
        return Fleet(
            hosts=tuple(hosts.values()) or (FleetSettings(**shared),),
            model=model,
            engine=EngineSettings(**options_of(EngineSettings, top)),
            routing=RoutingSettings(**options_of(RoutingSettings, top)),
        )


def write_fleet(fleet: Fleet, path: Path) -> None:
    shared, own_tables = _shared_and_own([_keys_of(host) for host in fleet.hosts])
    top = {"format-version": FORMAT_VERSION} | _keys_of(fleet.model) | _keys_of(fleet.engine)
    top |= shared | _keys_of(fleet.routing)
    # Left to itself, the library would write short tables inline.
    text = "\n[[hosts]]\n".join(tomli_w.dumps(msgspec.to_builtins(table)) for table in (top, *own_tables))
    write_whole(path, text.encode(), is_secret=fleet.has_secret)


def _shared_and_own(hosts: list[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """What all hosts have alike, and a table of the rest for each. One host needs no table."""
    if len(hosts) == 1:
        return hosts[0], []
    shared = {
        key: value
        for key, value in hosts[0].items()
        if key not in _COUNT_KEYS and all(host.get(key) == value for host in hosts)
    }
    # In a table, a count that is left out is 0.
    implied = shared | dict.fromkeys(_COUNT_KEYS, 0)
    return shared, [{key: value for key, value in host.items() if implied.get(key) != value} for host in hosts]


def _keys_of(settings: object) -> dict[str, Any]:
    names = [name for name in _ALWAYS_WRITTEN if hasattr(settings, name)] + given_fields(settings)
    return {name.replace("_", "-"): getattr(settings, name) for name in names}


@contextmanager
def _naming_line(path: Path, text: str, table_number: int = 0) -> Iterator[None]:
    """A refusal gets its place in the file, and its flags are spelt as the file's keys."""
    try:
        yield
    except UsageError as error:
        line = line_of(text, error.field, "hosts", table_number)
        raise UsageError(f"{path}, line {line}: {_DASHES_OF_FLAG.sub('', str(error))}") from error


def _checked_top(document: dict[str, Any]) -> dict[str, Any]:
    # First, since another version may have other keys.
    for key, version in document.items():
        if field_of(key) == "format_version" and version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
            raise UsageError(
                f"--format-version is {version!r}, and this warmturn reads {FORMAT_VERSION}", field="format_version"
            )
    top = typed_options(document, _TOP_TYPES)
    if "hosts" in top:
        require(0 < len(top["hosts"]) <= MAX_HOSTS, f"--hosts takes 1 to {MAX_HOSTS} tables", field="hosts")
        require("host" not in top, "--host belongs in each [[hosts]]; the router's is router-host", field="host")
    return top


def _host_of(table: dict[str, Any], shared: dict[str, Any]) -> FleetSettings:
    """What stands above the hosts holds for each that has workers of that role."""
    own = typed_options(table, _HOST_TYPES)
    require("host" in own, "a [[hosts]] table needs its `host`")
    inherited: dict[str, Any] = {f"{role}_workers": 0 for role in ROLES} | shared
    for role in ROLES:
        if not (inherited | own)[f"{role}_workers"]:
            inherited = {name: value for name, value in inherited.items() if name not in role_fields(role)}
    return FleetSettings(**inherited | own)


def _require_own_address(host: FleetSettings, taken: Collection[str], host_count: int) -> None:
    require(host.host not in taken, "two [[hosts]] have the same address: put their workers in one", field="host")
    require(
        host_count == 1 or host.host not in ALL_ADDRESSES,
        "each of several [[hosts]] needs the address that the others reach it at",
        field="host",
    )


def _refuse_options_of_missing_roles(hosts: Collection[FleetSettings], shared: dict[str, Any]) -> None:
    for role in ROLES:
        has_role = any(host.worker_count(role) for host in hosts)
        for name in role_fields(role):
            require(has_role or name not in shared, f"{flag_name(name)} {missing_role_reason(role)}", field=name)
