"""How a checkpoint is quantised, wherever its publisher says so."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from warmturn.common.errors import UsageError
from warmturn.cost.model_files import read_json_object, tensor_bytes_by_dtype

# Of config.json and Mistral's params.json. MLX and Mistral use `quantization`, and Ascend `quantize`.
_KEYS = ("quantization_config", "compression_config", "quantization", "quantize")
_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quanto_qmap.json",
)
# Ascend's, which gives a type for every tensor.
_DESCRIPTION_FILES = "quant_model_description*.json"

_METHOD_KEYS = ("quant_algo", "quant_method", "qformat_weight", "model_quant_type")
_WIDTH_KEYS = ("bits", "num_bits", "w_bit", "wbits", "nbits", "weight_bits")
_NAME_KEYS = (*_METHOD_KEYS, "dtype", "weights")
_EXCLUSION_KEYS = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
# Parts of a declaration that are not about the stored weights.
_OTHER_PARTS = re.compile(r"kv_|activation|input_|output_|bias|scale|sparsity|transform")
# The weights' bits in names such as w8a16, fp8_e4m3, NVFP4, qint4 and float8_e4m3fn.
_WIDTH_IN_NAME = re.compile(r"(?:\bw|_w|fp|int|nf|float)([1-8])(?!\d)")
_8_BIT_ACTIVATIONS = re.compile(r"a8|fp8|float8|mxfp4|mixed", re.IGNORECASE)
_4_BIT_ACTIVATIONS = re.compile(r"a4|nvfp4|modelopt_fp4", re.IGNORECASE)
_WEIGHT_ONLY = re.compile(r"a16|_wo\b|weight_?only", re.IGNORECASE)
_ALL_OF_A_PART = r"[.*$]*$"
_MLP = re.compile(rf"down_proj|(?:mlp|experts){_ALL_OF_A_PART}")
_EXPERTS = re.compile(rf"(?<!shared_)experts|mlp{_ALL_OF_A_PART}")
_SHARED_EXPERTS = re.compile(r"shared_experts?(?!_gate)")
_ATTENTION = re.compile(rf"o_proj|out_proj|(?:self|linear)_attn{_ALL_OF_A_PART}")
_SMALL_PARTS = re.compile(r"vis|audio|mtp")

_WIDE_DTYPES = ("F64", "F32", "F16", "BF16")
# Masks and positions are integers too, in any checkpoint.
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
    # Where they differ from the other weights'.
    expert_bits: int | None = None
    # What is left in 16 bits: attention and recurrent layers, and beside experts the other MLPs.
    has_wide_mixers: bool = False
    has_wide_common_mlps: bool = False


def with_quantization(config: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """The configuration with one `quantization_config`, in our spelling, if the checkpoint is quantised at all."""
    try:
        found = _find(config, folder)
    except RecursionError as error:
        raise UsageError(f"{folder}: the quantisation's JSON is nested too deeply") from error
    plain = _without_declarations(config)
    if isinstance(config.get("text_config"), dict):
        plain["text_config"] = _without_declarations(config["text_config"])
    return plain | {"quantization_config": msgspec.to_builtins(found)} if found else plain


def quantization_of(config: dict[str, Any]) -> Quantization | None:
    """`config` comes from `find_config`."""
    return msgspec.convert(config.get("quantization_config"), Quantization | None)


def kv_cache_dtype_in(config: dict[str, Any] | None, flag: str = "auto", engine: str | None = None) -> str:
    """The type of an engine's KV cache: that of `--kv-cache-dtype`, or else the checkpoint's own, or `auto`."""
    found = quantization_of(config) if config else None
    if found is None or flag != "auto":
        return flag
    # SGLang reads only ModelOpt's declaration.
    if engine == "sglang" and found.quant_method.startswith("compressed"):
        return flag
    return found.kv_cache_dtype


def _without_declarations(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _KEYS}


def _find(config: dict[str, Any], folder: Path | None) -> Quantization | None:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    declared = [_read(declaration, text) for declaration in _declarations([config, text], folder)]
    quantised = [each for each in declared if each.bits != 16]
    kv_cache_dtype = next((each.kv_cache_dtype for each in declared if each.kv_cache_dtype != "auto"), "auto")
    if quantised:
        widths = {each.bits for each in quantised}
        method = " and ".join(dict.fromkeys(each.quant_method for each in quantised))
        return Quantization(
            quant_method=method,
            bits=widths.pop() if len(widths) == 1 else None,
            kv_cache_dtype=kv_cache_dtype,
            activation_bits=min(each.activation_bits for each in quantised),
            expert_bits=next(filter(None, (each.expert_bits for each in quantised)), None),
            has_wide_mixers=any(each.has_wide_mixers for each in quantised),
            has_wide_common_mlps=any(each.has_wide_common_mlps for each in quantised),
        )
    if folder and (stored_as := _undeclared_type(folder)):
        # Without a declaration, integers could hold packed weights of any width.
        method = f"a method that no file names, into {stored_as}"
        return Quantization(quant_method=method, bits=None, kv_cache_dtype=kv_cache_dtype)
    if kv_cache_dtype != "auto":
        return Quantization(quant_method=declared[0].quant_method, bits=16, kv_cache_dtype=kv_cache_dtype)
    return None


def _declarations(configs: list[dict[str, Any]], folder: Path | None) -> Iterator[dict[str, Any]]:
    if folder and (folder / "params.json").is_file():
        configs = [*configs, read_json_object(folder / "params.json")]
    for config in configs:
        for value in filter(None, map(config.get, _KEYS)):
            yield value if isinstance(value, dict) else {"quant_method": value}
        dtype = str(config.get("dtype") or config.get("torch_dtype"))
        if _WIDTH_IN_NAME.search(dtype):
            yield {"quant_method": dtype}
    if folder is None:
        return
    for file in filter(Path.is_file, (folder / name for name in _FILES)):
        if content := read_json_object(file):
            yield content
    for file in sorted(folder.glob(_DESCRIPTION_FILES)):
        yield _of_description(read_json_object(file))


def _of_description(description: dict[str, Any]) -> dict[str, Any]:
    types = {str(kind) for name, kind in description.items() if name.endswith(".weight")} - {"FLOAT"}
    return {
        "quant_algo": " ".join(sorted(types)) or description.get("model_quant_type"),
        "kv_cache_quant_algo": description.get("kv_cache_type") or description.get("kv_quant_type"),
    }


def _read(declaration: dict[str, Any], config: dict[str, Any]) -> Quantization:
    # ModelOpt's file keeps it one level down.
    if isinstance(declaration.get("quantization"), dict):
        declaration = declaration | declaration["quantization"]
    method = next(filter(None, map(declaration.get, _METHOD_KEYS)), "an unnamed method")
    method = " ".join(str(method)[:60].split())
    if str(declaration.get("format")).startswith("nvfp4"):
        method += " in NVFP4"
    widths = set(_widths(declaration))
    if widths:
        widths.update(_widths({"dtype": config.get("expert_dtype")}))
    has_experts = any(value for key, value in config.items() if key.endswith("_experts"))
    excludes = partial(_excludes_much, declaration, config.get("num_hidden_layers"))
    bits = expert_bits = None
    if not widths and _leaves_weights_alone(declaration):
        bits = 16
    elif excludes(_EXPERTS if has_experts else _MLP):
        method += " in only a part of its layers"
    elif has_experts and widths == {4, 8}:
        # Experts are nearly all of the weights, so the narrower width is theirs.
        bits, expert_bits = 8, 4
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
        has_wide_mixers=excludes(_ATTENTION),
        has_wide_common_mlps=has_experts and excludes(_SHARED_EXPERTS),
    )


def _activation_bits(declaration: dict[str, Any], method: str) -> int:
    """Compressed-tensors and Quark give the activations a scheme. Other methods say it by their name."""
    groups = declaration.get("config_groups")
    if isinstance(groups, dict) and groups:
        return max(_bits_of(group, "input_activations") for group in groups.values())
    if "global_quant_config" in declaration:
        return _bits_of(declaration["global_quant_config"], "input_tensors")
    return activation_bits_of(method)


def activation_bits_of(method: str) -> int:
    if _WEIGHT_ONLY.search(method):
        return 16
    if _8_BIT_ACTIVATIONS.search(method):
        return 8
    return 4 if _4_BIT_ACTIVATIONS.search(method) else 16


def _bits_of(schemes: object, part: str) -> int:
    return max(_widths(schemes.get(part)), default=16) if isinstance(schemes, dict) else 16


def _widths(part: object) -> Iterator[int]:
    """Every width that a declaration gives to some weights."""
    if isinstance(part, list):
        for each in part:
            yield from _widths(each)
    if not isinstance(part, dict):
        return
    for key, value in part.items():
        if key in _WIDTH_KEYS and isinstance(value, int | float):
            yield round(value) if 0 < value <= 64 else 0
        elif key in _NAME_KEYS and isinstance(value, str):
            yield from map(int, _WIDTH_IN_NAME.findall(value.lower()))
        elif key in ("load_in_8bit", "load_in_4bit") and value:
            yield 8 if key == "load_in_8bit" else 4
        elif not _OTHER_PARTS.match(key):
            yield from _widths(value)


def _leaves_weights_alone(declaration: dict[str, Any]) -> bool:
    """As in a checkpoint that is only sparse, or has only a KV cache's scales."""
    if "quant_algo" in declaration:
        return declaration["quant_algo"] in (None, "FLOAT")
    is_compressed = str(declaration.get("quant_method")).replace("_", "-") == "compressed-tensors"
    return is_compressed and not declaration.get("config_groups")


def _excludes_much(declaration: dict[str, Any], layer_count: object, part: re.Pattern[str]) -> bool:
    """Whether that part of over a quarter of the layers stays in 16 bits."""
    lists = (names for names in map(declaration.get, _EXCLUSION_KEYS) if isinstance(names, list))
    layers = set()
    for name in (str(name)[:200] for names in lists for name in names):
        if not part.search(name) or _SMALL_PARTS.search(name):
            continue
        number = re.search(r"\d+", name)
        if number is None:
            return True
        layers.add(number[0])
    return isinstance(layer_count, int) and 4 * len(layers) > layer_count


def _kv_cache_dtype(declaration: dict[str, Any]) -> str:
    scheme = declaration.get("kv_cache_scheme") or declaration.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        kind = "fp" if scheme.get("type") == "float" else "int"
        scheme = f"{kind}{scheme.get('num_bits')}"
    name = "".join(str(scheme or "auto")[:20].lower().split())
    # C8 is Ascend's name.
    return "int8" if name == "c8" else name


def _undeclared_type(folder: Path) -> str | None:
    sizes = tensor_bytes_by_dtype(folder)
    narrow = {dtype: size for dtype, size in sizes.items() if dtype not in _WIDE_DTYPES}
    if sum(narrow.values()) > _LEAST_QUANTISED_SHARE * sizes.total() > 0:
        return f"tensors of {max(narrow, key=narrow.__getitem__)[:20]!r}"
    packed = (file.name for file in folder.glob("*.gguf") if not re.search(r"f16|f32", file.name.lower()))
    return None if sizes else next(packed, None)
