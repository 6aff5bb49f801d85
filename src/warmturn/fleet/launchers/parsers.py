"""Tool-call and reasoning parsers: each model family's, and each engine's name for them."""

import re

from warmturn.fleet.model import Fleet
from warmturn.worker.settings import ModelSettings

# The first pattern that a model's name has gives its tool-call and reasoning parsers, in vLLM's spelling.
_FAMILIES: tuple[tuple[str, str | None, str | None], ...] = (
    (r"deepseek.*r1", None, "deepseek_r1"),
    (r"deepseek.*v4\.1", "deepseek_v41", "deepseek_v41"),
    (r"deepseek.*v4", "deepseek_v4", "deepseek_v4"),
    (r"deepseek.*v3\.2", "deepseek_v32", "deepseek_v3"),
    (r"deepseek.*v3\.1", "deepseek_v31", "deepseek_v3"),
    (r"deepseek.*v3", "deepseek_v3", None),
    (r"qwen3.?coder", "qwen3_coder", None),
    (r"qwen3\.\d", "qwen3_coder", "qwen3"),
    (r"qwen3.*instruct", "hermes", None),
    (r"qwen3.*thinking|qwq", "hermes", "deepseek_r1"),
    (r"qwen3", "hermes", "qwen3"),
    (r"qwen2|hermes|smollm", "hermes", None),
    (r"llama.?3(?!\d)", "llama3_json", None),
    (r"llama.?4(?!\d)", "llama4_pythonic", None),
    (r"glm.?(4\.7|5)", "glm47", "glm45"),
    (r"glm.?4\.[56]", "glm45", "glm45"),
    (r"kimi.?k2.instruct", "kimi_k2", None),
    (r"kimi.?k2", "kimi_k2", "kimi_k2"),
    (r"minimax.?m2", "minimax_m2", "minimax_m2"),
    (r"gpt.?oss", "openai", "openai_gptoss"),
    (r"mistral|devstral", "mistral", None),
)
# vLLM's name and SGLang's, where they differ.
_TOOL_CALL_NAMES = {
    "llama3_json": "llama3",
    "openai": "gpt-oss",
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "deepseek_v32": "deepseekv32",
    "deepseek_v4": "deepseekv4",
    "deepseek_v41": "deepseekv41",
    "glm45": "glm",
    "llama4_pythonic": "pythonic",
    "minimax_m2": "minimax-m2",
}
_REASONING_NAMES = {
    "deepseek_r1": "deepseek-r1",
    "deepseek_v3": "deepseek-v3",
    "deepseek_v4": "deepseek-v4",
    "deepseek_v41": "deepseek-v41",
    "openai_gptoss": "gpt-oss",
    "minimax_m2": "minimax",
}


def parsers_of(fleet: Fleet) -> tuple[str | None, str | None]:
    """For tool calls and for reasoning, as the fleet's engine spells them."""
    tool_call, reasoning = _parsers_of_family(fleet.model)
    return (
        _in_spelling_of(fleet.model.engine, fleet.engine.tool_call_parser or tool_call, _TOOL_CALL_NAMES),
        _in_spelling_of(fleet.model.engine, fleet.engine.reasoning_parser or reasoning, _REASONING_NAMES),
    )


def _parsers_of_family(model: ModelSettings) -> tuple[str | None, str | None]:
    # The folders above a model say less of it than its own name does.
    for name in [*reversed(model.model_path.split("/")), model.model_name]:
        for pattern, tool_call, reasoning in _FAMILIES:
            if re.search(pattern, name.lower()):
                return tool_call, reasoning
    return None, None


def _in_spelling_of(engine: str, parser: str | None, sglang_names: dict[str, str]) -> str | None:
    if parser is None or parser.lower() == "none":
        return None
    if engine == "sglang":
        return sglang_names.get(parser, parser)
    vllm_names = {sglang: vllm for vllm, sglang in sglang_names.items()} | {"qwen": "hermes", "qwen25": "hermes"}
    # vLLM has a `pythonic` of its own.
    vllm_names.pop("pythonic", None)
    return vllm_names.get(parser, parser)
