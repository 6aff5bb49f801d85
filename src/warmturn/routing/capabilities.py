"""What each engine can do with its cache. The gateway, the launchers and the simulator all read it here."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    # A worker that was started for one phase still answers a plain request.
    any_role_serves_alone: bool = True
    # A direct worker can be the reader of a hand-off, as a decode worker is.
    any_role_takes_handoff: bool = False
    # A hand-off has one ticket, so a second prompt would be answered from the first one's KV.
    hands_off_one_sequence: bool = False
    # It fetches any prefix from a peer that can too.
    pulls: bool = False
    # It frees a conversation by name.
    drops: bool = False
    # It fetches a conversation from a peer by name, with no prompt, and so between its turns.
    takes: bool = False
    # It can be told what to evict first, and can be given eviction priorities.
    evicts_on_hint: bool = False
    evicts_by_priority: bool = False


BUILTIN = Capabilities(
    any_role_takes_handoff=True, pulls=True, drops=True, takes=True, evicts_on_hint=True, evicts_by_priority=True
)
VLLM_PLUGIN = Capabilities(any_role_takes_handoff=True, hands_off_one_sequence=True, pulls=True, drops=True, takes=True)
# With NIXL, with Mooncake, or with no connector.
VLLM = Capabilities(hands_off_one_sequence=True)
# Direct workers that serve their host tiers to each other.
VLLM_HOST_TIER = Capabilities(hands_off_one_sequence=True, pulls=True)
SGLANG = Capabilities(any_role_serves_alone=False, evicts_by_priority=True)


def capabilities_of(engine: str, has_plugin: bool = False, shares_host_tier: bool = False) -> Capabilities:
    if engine == "sglang":
        return SGLANG
    if engine != "vllm":
        return BUILTIN
    if has_plugin:
        return VLLM_PLUGIN
    return VLLM_HOST_TIER if shares_host_tier else VLLM
