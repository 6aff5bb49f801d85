"""Rules for the source as a whole."""

import ast
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Modules whose distributions have other names.
DISTRIBUTIONS = {
    "backports": {"backports-zstd"},
    "dateutil": {"python-dateutil"},
    "opentelemetry": {"opentelemetry-api", "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"},
    "zmq": {"pyzmq"},
}
# Python has the first from 3.14 on, PyTorch brings its own Triton, and the plug-in runs inside vLLM.
IMPORTED_BUT_NOT_DECLARED = {"compression", "triton", "vllm"}
# aiohttp imports the first, and the transports load the others by name.
DECLARED_BUT_NOT_IMPORTED = {"brotli", "nixl", "mooncake-transfer-engine"}


def syntax_nodes():
    """Every node of every module, with the module's path."""
    for path in sorted((ROOT / "src").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield str(path.relative_to(ROOT)), node


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path, node in syntax_nodes():
        if isinstance(node, ast.ClassDef):
            places[node.name.lstrip("_")].append(path)
    assert "Scheduler" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def imported_distributions():
    modules = set()
    for _, node in syntax_nodes():
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    packages -= {"warmturn", *sys.stdlib_module_names, *IMPORTED_BUT_NOT_DECLARED}
    return {name for package in packages for name in DISTRIBUTIONS.get(package, {package.replace("_", "-")})}


def names_in(requirements):
    return {re.match(r"[\w.-]+", requirement)[0].replace(".", "-") for requirement in requirements}


def test_exactly_what_is_imported_is_declared():
    declared = names_in(PROJECT["dependencies"])
    for extra, requirements in PROJECT["optional-dependencies"].items():
        if extra != "dev":
            declared |= names_in(requirements)
    assert declared == imported_distributions() | DECLARED_BUT_NOT_IMPORTED


def test_the_routers_install_is_light():
    assert not names_in(PROJECT["dependencies"]) & {"matplotlib", "pandas", "scipy", "torch", "transformers"}
