"""How a checkpoint is quantised, wherever its publisher says so.

A declaration is one JSON object that describes the quantisation, such as `quantization_config` in config.json or
ModelOpt's hf_quant_config.json. Every tool spells its own, and a checkpoint may have several. Each is read into a
`Quantization`, and those are merged.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from warmturn.common.errors import UsageError
from warmturn.cost.model_files import language_model_key, read_json_object, tensor_bytes_by_dtype

_Declaration: TypeAlias = dict[str, Any]

# Where config.json and Mistral's params.json keep a declaration. MLX and Mistral use the third, and Ascend the last.
_DECLARATION_KEYS = ("quantization_config", "compression_config", "quantization", "quantize")
_DECLARATION_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quanto_qmap.json",
)
_ASCEND_FILES = "quant_model_description*.json"

# The keys of a declaration.
_METHOD_KEYS = ("quant_algo", "quant_method", "qformat_weight", "model_quant_type")
_BITS_KEYS = ("bits", "num_bits", "w_bit", "wbits", "nbits", "weight_bits")
_TYPE_NAME_KEYS = (*_METHOD_KEYS, "dtype", "weights")
_BITSANDBYTES_SWITCHES = {"load_in_8bit": 8, "load_in_4bit": 4}
_EXCLUSION_KEYS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
_NOT_ABOUT_WEIGHTS = re.compile(r"kv_|activation|input_|output_|bias|scale|sparsity|transform")

# The names of methods and types, such as w8a16, fp8_e4m3, NVFP4, qint4 and float8_e4m3fn.
_WEIGHT_BITS_IN_NAME = re.compile(r"(?:\bw|_w|fp|int|nf|float)([1-8])(?!\d)")
_8_BIT_ACTIVATIONS = re.compile(r"a8|fp8|float8|mxfp4|mixed", re.IGNORECASE)
_4_BIT_ACTIVATIONS = re.compile(r"a4|nvfp4|modelopt_fp4", re.IGNORECASE)
_WEIGHT_ONLY = re.compile(r"a16|_wo\b|weight_?only", re.IGNORECASE)

# The modules that a declaration excludes. A part of a layer counts as excluded if its output projection is, or if
# the name ends at that part or goes on only with wildcards, as in `re:.*self_attn.*`.
_THEN_ONLY_WILDCARDS = r"[.*$]*$"
_MLP = re.compile(rf"down_proj|(?:mlp|experts){_THEN_ONLY_WILDCARDS}")
_EXPERTS = re.compile(rf"(?<!shared_)experts|mlp{_THEN_ONLY_WILDCARDS}")
_SHARED_EXPERTS = re.compile(r"shared_experts?(?!_gate)")
_ATTENTION = re.compile(rf"o_proj|out_proj|(?:self|linear)_attn{_THEN_ONLY_WILDCARDS}")
# Vision and audio towers and draft heads, which the cost model leaves out.
_OUTSIDE_THE_DECODER = re.compile(r"vis|audio|mtp")
# Many checkpoints leave their first and last layers alone, which changes little.
_NEGLIGIBLE_SHARE_OF_LAYERS = 0.25

_UNQUANTISED_DTYPES = ("F64", "F32", "F16", "BF16")
_UNQUANTISED_GGUF = re.compile(r"f16|f32", re.IGNORECASE)
# Of a checkpoint's bytes. Masks and positions are integers too, in any checkpoint.
_LEAST_QUANTISED_SHARE = 0.1


class Quantization(msgspec.Struct, frozen=True, kw_only=True):
    """What `find_config` leaves under `quantization_config`."""

    quant_method: str
    # Of the weights: 16 where only the KV cache is quantised, and None where no one width is known.
    bits: int | None
    # What engines make of `--kv-cache-dtype auto` for this checkpoint.
    kv_cache_dtype: str = "auto"
    # At 16 the weights are widened as they are read, and multiply no faster than 16-bit ones.
    activation_bits: int = 16
    # Only where the experts' weights have another width than `bits`.
    expert_bits: int | None = None
    # Attention and recurrent layers stay in 16 bits.
    has_wide_mixers: bool = False
    # In a model with experts, the MLPs that every token goes through stay in 16 bits.
    has_wide_common_mlps: bool = False


def with_quantization(config: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Replaces a configuration's declarations by one `quantization_config` in our spelling, or by none."""
    inner_key = language_model_key(config)
    language_model = config[inner_key] if inner_key else config
    try:
        declarations = _declarations([config, language_model], folder)
        found = _of_checkpoint([_read(each, language_model) for each in declarations], folder)
    except RecursionError as error:
        raise UsageError(f"{folder or 'the configuration'}: the quantisation's JSON is nested too deeply") from error
    changed = _without_declarations(config)
    if inner_key:
        changed[inner_key] = _without_declarations(language_model)
    if found:
        changed["quantization_config"] = msgspec.to_builtins(found)
    return changed


def quantization_of(config: dict[str, Any]) -> Quantization | None:
    """`config` comes from `find_config`."""
    return msgspec.convert(config.get("quantization_config"), Quantization | None)


def kv_cache_dtype_in(config: dict[str, Any] | None, flag: str = "auto", engine: str | None = None) -> str:
    """The type of an engine's KV cache: that of `--kv-cache-dtype`, or else the checkpoint's own, or `auto`."""
    found = quantization_of(config) if config else None
    if found is None or flag != "auto":
        return flag
    # SGLang follows ModelOpt's declaration, but not that of compressed-tensors.
    if engine == "sglang" and found.quant_method.startswith("compressed"):
        return "auto"
    return found.kv_cache_dtype


def activation_bits_of(method: str) -> int:
    """Goes by the method's name alone."""
    if _WEIGHT_ONLY.search(method):
        return 16
    if _8_BIT_ACTIVATIONS.search(method):
        return 8
    if _4_BIT_ACTIVATIONS.search(method):
        return 4
    return 16


# Finding a checkpoint's declarations, and merging them.


def _declarations(configs: list[dict[str, Any]], folder: Path | None) -> Iterator[_Declaration]:
    for config in configs:
        yield from _declarations_in(config)
    if folder is None:
        return
    if (folder / "params.json").is_file():
        yield from _declarations_in(read_json_object(folder / "params.json"))
    for name in _DECLARATION_FILES:
        if (folder / name).is_file() and (declaration := read_json_object(folder / name)):
            yield declaration
    for file in sorted(folder.glob(_ASCEND_FILES)):
        yield _ascend_declaration(read_json_object(file))


def _declarations_in(config: dict[str, Any]) -> Iterator[_Declaration]:
    for key in _DECLARATION_KEYS:
        if value := config.get(key):
            # Some give only the method's name.
            yield value if isinstance(value, dict) else {"quant_method": value}
    dtype = str(config.get("dtype") or config.get("torch_dtype"))
    if _WEIGHT_BITS_IN_NAME.search(dtype):
        yield {"quant_method": dtype}


def _ascend_declaration(description: dict[str, Any]) -> _Declaration:
    """Ascend's file names the type of every tensor, which is FLOAT for those that are not quantised."""
    types = {str(kind) for name, kind in description.items() if name.endswith(".weight")} - {"FLOAT"}
    return {
        "quant_algo": " ".join(sorted(types)) or description.get("model_quant_type"),
        "kv_cache_quant_algo": description.get("kv_cache_type") or description.get("kv_quant_type"),
    }


def _without_declarations(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _DECLARATION_KEYS}


def _of_checkpoint(declared: list[Quantization], folder: Path | None) -> Quantization | None:
    kv_cache_dtype = next((each.kv_cache_dtype for each in declared if each.kv_cache_dtype != "auto"), "auto")
    if of_weights := [each for each in declared if each.bits != 16]:
        return replace(_merged(of_weights), kv_cache_dtype=kv_cache_dtype)
    if folder and (stored_as := _undeclared_format(folder)):
        # Without a declaration, integers could hold packed weights of any width.
        method = f"a method that no file names, into {stored_as}"
        return Quantization(quant_method=method, bits=None, kv_cache_dtype=kv_cache_dtype)
    if kv_cache_dtype != "auto":
        return Quantization(quant_method=declared[0].quant_method, bits=16, kv_cache_dtype=kv_cache_dtype)
    return None


def _merged(declared: list[Quantization]) -> Quantization:
    """Declarations that disagree on the weights' width leave it unknown."""
    widths = {each.bits for each in declared}
    methods = dict.fromkeys(each.quant_method for each in declared)
    return Quantization(
        quant_method=" and ".join(methods),
        bits=widths.pop() if len(widths) == 1 else None,
        activation_bits=min(each.activation_bits for each in declared),
        expert_bits=next((each.expert_bits for each in declared if each.expert_bits), None),
        has_wide_mixers=any(each.has_wide_mixers for each in declared),
        has_wide_common_mlps=any(each.has_wide_common_mlps for each in declared),
    )


def _undeclared_format(folder: Path) -> str | None:
    """Returns in words how the weights are stored, if their files show that they are quantised."""
    bytes_by_dtype = tensor_bytes_by_dtype(folder)
    if not bytes_by_dtype:
        return next((file.name for file in folder.glob("*.gguf") if not _UNQUANTISED_GGUF.search(file.name)), None)
    narrow = {dtype: size for dtype, size in bytes_by_dtype.items() if dtype not in _UNQUANTISED_DTYPES}
    if sum(narrow.values()) > _LEAST_QUANTISED_SHARE * bytes_by_dtype.total() > 0:
        commonest = max(narrow, key=lambda dtype: narrow[dtype])
        return f"tensors of {commonest[:20]!r}"
    return None


# Reading one declaration.


def _read(declaration: _Declaration, language_model: dict[str, Any]) -> Quantization:
    # ModelOpt's file keeps it one level down.
    if isinstance(declaration.get("quantization"), dict):
        declaration = declaration | declaration["quantization"]
    method = _method_of(declaration)
    widths = set(_widths_in(declaration))
    if widths:
        # The experts' type may stand in the configuration, and not in the declaration.
        widths.update(_widths_in({"dtype": language_model.get("expert_dtype")}))
    has_experts = any(value for key, value in language_model.items() if key.endswith("_experts"))

    def stays_wide(part: re.Pattern[str]) -> bool:
        return _is_excluded(part, declaration, language_model.get("num_hidden_layers"))

    bits = None
    expert_bits = None
    if not widths and _leaves_weights_alone(declaration):
        bits = 16
    elif stays_wide(_EXPERTS if has_experts else _MLP):
        method += " in only a part of its layers"
    elif has_experts and widths == {4, 8}:
        bits = 8
        # Experts are nearly all of the weights, so the narrower width is theirs.
        expert_bits = 4
    elif len(widths) > 1:
        method += " in several widths"
    elif widths:
        bits = widths.pop()
    return Quantization(
        quant_method=method,
        bits=bits,
        kv_cache_dtype=_kv_cache_dtype(declaration),
        activation_bits=_activation_bits(declaration, method),
        expert_bits=expert_bits,
        has_wide_mixers=stays_wide(_ATTENTION),
        has_wide_common_mlps=has_experts and stays_wide(_SHARED_EXPERTS),
    )


def _method_of(declaration: _Declaration) -> str:
    """Returns one short line, since refusals quote it."""
    name = next((declaration[key] for key in _METHOD_KEYS if declaration.get(key)), "an unnamed method")
    method = " ".join(str(name)[:60].split())
    # Compressed-tensors names NVFP4 only as its format, and `weights` tells the size of the scales by the method.
    if str(declaration.get("format")).startswith("nvfp4"):
        method += " in NVFP4"
    return method


def _widths_in(part: object) -> Iterator[int]:
    """Yields every width, in bits, that a part of a declaration gives at any depth. An impossible one is 0."""
    if isinstance(part, list):
        for each in part:
            yield from _widths_in(each)
    if not isinstance(part, dict):
        return
    for key, value in part.items():
        if key in _BITS_KEYS and isinstance(value, int | float):
            yield round(value) if 0 < value <= 64 else 0
        elif key in _TYPE_NAME_KEYS and isinstance(value, str):
            yield from map(int, _WEIGHT_BITS_IN_NAME.findall(value.lower()))
        elif key in _BITSANDBYTES_SWITCHES and value:
            yield _BITSANDBYTES_SWITCHES[key]
        elif not _NOT_ABOUT_WEIGHTS.match(key):
            yield from _widths_in(value)


def _leaves_weights_alone(declaration: _Declaration) -> bool:
    """As in a checkpoint that is only sparse, or has only a KV cache's scales."""
    if "quant_algo" in declaration:
        return declaration["quant_algo"] in (None, "FLOAT")
    is_compressed_tensors = str(declaration.get("quant_method")).replace("_", "-") == "compressed-tensors"
    return is_compressed_tensors and not declaration.get("config_groups")


def _is_excluded(part: re.Pattern[str], declaration: _Declaration, layer_count: object) -> bool:
    """Says whether this part stays in 16 bits in more than a few layers."""
    layers = set()
    for module in _excluded_modules(declaration):
        if not part.search(module) or _OUTSIDE_THE_DECODER.search(module):
            continue
        layer = re.search(r"\d+", module)
        if layer is None:
            # A name without a layer's number matches in every layer.
            return True
        layers.add(layer[0])
    return isinstance(layer_count, int) and len(layers) / _NEGLIGIBLE_SHARE_OF_LAYERS > layer_count


def _excluded_modules(declaration: _Declaration) -> Iterator[str]:
    for key in _EXCLUSION_KEYS:
        if isinstance(names := declaration.get(key), list):
            # A very long name would make the patterns slow.
            yield from (str(name)[:200] for name in names)


def _activation_bits(declaration: _Declaration, method: str) -> int:
    """Compressed-tensors and Quark give the activations a scheme. Other methods say it by their name."""
    groups = declaration.get("config_groups")
    if isinstance(groups, dict) and groups:
        return max(_scheme_bits(group, "input_activations") for group in groups.values())
    if "global_quant_config" in declaration:
        return _scheme_bits(declaration["global_quant_config"], "input_tensors")
    return activation_bits_of(method)


def _scheme_bits(schemes: object, key: str) -> int:
    """What has no scheme stays in 16 bits."""
    if not isinstance(schemes, dict):
        return 16
    return max(_widths_in(schemes.get(key)), default=16)


def _kv_cache_dtype(declaration: _Declaration) -> str:
    """Returns it as `--kv-cache-dtype` spells it."""
    scheme = declaration.get("kv_cache_scheme") or declaration.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        kind = "fp" if scheme.get("type") == "float" else "int"
        scheme = f"{kind}{scheme.get('num_bits')}"
    name = "".join(str(scheme or "auto")[:20].lower().split())
    # C8 is Ascend's name.
    return "int8" if name == "c8" else name
