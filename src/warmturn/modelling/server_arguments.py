"""What a simulation takes from a worker's command line. Whatever could change its result is followed or refused."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePath
from typing import Annotated, Any, get_args, get_type_hints

import msgspec

from warmturn.common.errors import UsageError, require
from warmturn.common.flags import naming_flag
from warmturn.common.masking import is_secret_name
from warmturn.common.units import parse_bytes
from warmturn.cost.dtypes import QUANTIZATIONS, Dtype
from warmturn.fleet.engine_flags import DataParallelism, data_parallelism_in, flags_in
from warmturn.modelling.server_flags import BUILTIN, FLAGS_OF, HARMLESS_VARIABLES, UNMODELLED, ServerFlags
from warmturn.wire.kv import PrefillOrder

_CHOICES = {"prefill_order": get_args(PrefillOrder), "quantization": QUANTIZATIONS, "dtype": get_args(Dtype)}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_NO_LIMIT = 2**30
_PROGRAM = re.compile(r"vllm|sglang|warmturn|python")
# With these, conda, uv and docker name an environment, a package or a folder, which is often called after the engine.
_NAMING_FLAGS = ("-n", "--name", "-p", "--prefix", "--with", "--from", "--python", "--project", "-v", "--volume", "-w")
_PYTHON_FLAGS = ("-m", "-u", "-P", "-I", "-s", "-B")
# Set in place, or handed on by name as `docker run -e` does.
_VARIABLE = re.compile(r"(?:--env=|--export=|-e)?(?:([A-Za-z_]\w*)=|((?:VLLM|SGLANG)_\w+)$)")


class _SpeculativeConfig(msgspec.Struct, forbid_unknown_fields=True):
    method: str
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=1)] = 1
    model: str | None = None


@dataclass(frozen=True, kw_only=True)
class ServerArguments:
    max_step_tokens: int | None = None
    max_running_requests: int | None = None
    context_tokens: int | None = None
    max_cache_tokens: int | None = None
    cache_bytes_per_rank: int | None = None
    host_cache_bytes: int | None = None
    memory_share: float | None = None
    prefill_order: PrefillOrder = "arrival"
    dtype: Dtype | None = None
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    tp_size: int | None = None
    data_parallelism: DataParallelism = field(default_factory=DataParallelism)
    has_expert_parallel: bool = False
    ep_size: int = 1
    draft_method: str | None = None
    draft_tokens: int | None = None
    # The drafts and the token before them.
    verified_tokens: int | None = None
    has_mixed_chunks: bool = False
    has_decode_cache: bool = False
    is_eager: bool = False


_SWITCHES = {name for name, kind in get_type_hints(ServerArguments).items() if kind is bool}


def read_server_arguments(words: list[str], engine: str) -> ServerArguments:
    return ServerArguments(**stated_arguments(words, engine))


def stated_arguments(words: list[str], engine: str) -> dict[str, Any]:
    """Returns the fields of `ServerArguments` that these flags set."""
    flags = FLAGS_OF[engine]
    stated: dict[str, Any] = {}
    for flag, value in flags_in(words):
        match flags.field_of(flag):
            case "speculation":
                stated |= _speculation(flag, value)
            case "data_parallelism":
                stated["data_parallelism"] = data_parallelism_in(words)
            case str(name):
                stated[name] = _value(name, flag, value, flags)
            case None if not _changes_nothing(flag, value, flags):
                raise UsageError(f"--extra-server-args: {_why_refused(flag, engine)}")
    return stated


def require_plain_command(command: list[str], engine: str) -> None:
    """An --engine-command may say where the engine is, and not how it behaves."""
    # A wrapper may take a whole command as one word.
    words = [part.strip("'\"") for word in command for part in re.split(r"[\s;&]+", word)]
    for word in words:
        if variable := _VARIABLE.match(word):
            name = variable[1] or variable[2]
            require(
                is_secret_name(name) or re.fullmatch(HARMLESS_VARIABLES, name, re.VERBOSE) is not None,
                f"--engine-command: a simulation cannot tell what the variable {name} changes, so leave it out",
            )
        require(
            not word.startswith("--env-file"),
            "--engine-command: a simulation does not read an --env-file, so leave it out",
        )
    for flag, value in flags_in(_from_the_engine_on(words)):
        require(
            flag in _PYTHON_FLAGS or _changes_nothing(flag, value, FLAGS_OF[engine]),
            f"--engine-command: a simulation follows no {flag} there, so give it in --extra-server-args",
        )


def _from_the_engine_on(words: list[str]) -> list[str]:
    """The flags before the engine's name are a wrapper's."""
    for index, (before, word) in enumerate(pairwise(["", *words])):
        if _PROGRAM.match(PurePath(word).name) and before not in _NAMING_FLAGS:
            return words[index:]
    return words


def _changes_nothing(flag: str, value: str, flags: ServerFlags) -> bool:
    if flag in flags.default_switches or value in flags.default_values.get(flag, ()):
        return True
    # vLLM takes the fields of a JSON flag as --flag.field, and has a --no-flag for each switch.
    name = flag.partition(".")[0].removesuffix("+")
    return flag in flags.harmless or re.sub(r"^--no-", "--", name) in flags.harmless


def _why_refused(flag: str, engine: str) -> str:
    for feature, starts in UNMODELLED.items():
        if flag.startswith(starts):
            return f"the cost model does not know {feature}, so leave out {flag}"
    flags = FLAGS_OF[engine]
    if flag == "--config":
        return "a simulation does not read a --config file: give its entries as flags"
    if flag in flags.default_values:
        return (
            f"a simulation knows {flag} only as {' or '.join(flags.default_values[flag])}: give that, or leave it out"
        )
    if any(other.field_of(flag) for other in FLAGS_OF.values()):
        return f"{flag} is another engine's flag, and not one of {engine}'s: leave it out, or give that --engine"
    known = flags.harmless.union(*flags.followed.values())
    if whole := sorted(name for name in known if name.startswith(flag)):
        return f"write {flag} in full, such as {whole[0]}"
    return f"a simulation cannot tell what {flag} changes, so leave it out"


def _value(name: str, flag: str, text: str, flags: ServerFlags) -> str | float | None:
    if name in _SWITCHES:
        return not flag.startswith("--no-")
    if name in ("kv_cache_dtype", "draft_method"):
        return text
    if choices := _CHOICES.get(name):
        choice = _DTYPE_ALIASES.get(text, text)
        long_flag = flags.followed[name][0]
        require(
            choice in choices,
            f"--extra-server-args: in a simulation {long_flag} takes {', '.join(choices)}, and not {text!r}",
        )
        return choice
    if name == "memory_share":
        is_share = re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", text) is not None and 0 < float(text) <= 1
        require(is_share, f"--extra-server-args: {flag} takes a share above 0 and up to 1, not {text!r}")
        return float(text)
    if name == "context_tokens" and text.lower() in ("-1", "auto"):
        return None
    if flag == "--chunked-prefill-size" and text == "-1":
        return _NO_LIMIT
    if flags is BUILTIN and name in ("cache_bytes_per_rank", "host_cache_bytes"):
        with naming_flag("extra_server_args"):
            count = parse_bytes(text)
    else:
        count = _count(text)
    require(count > 0, f"--extra-server-args: {flag} takes a count above 0, not {text!r}")
    return count


def _speculation(flag: str, text: str) -> dict[str, Any]:
    try:
        config = msgspec.json.decode(text, type=_SpeculativeConfig)
    except (msgspec.DecodeError, RecursionError) as error:
        advice = "Give it as JSON with method and num_speculative_tokens"
        raise UsageError(f"--extra-server-args: a simulation cannot follow {flag}: {error}. {advice}") from error
    return {"draft_method": config.method, "draft_tokens": config.num_speculative_tokens}


def _count(text: str) -> int:
    """As vLLM reads one: 25.6k is 25,600, and 32K is 32,768. What is no count is 0."""
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?)([kmgtKMGT]?)", text)
    return int(float(found[1]) * _MULTIPLES[found[2]]) if found else 0
