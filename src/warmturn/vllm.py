"""The vLLM plug-in: `"kv_connector_module_path": "warmturn.vllm"`. It imports only inside vLLM's environment."""

from warmturn.transfer.vllm.contract import require_known_release

require_known_release()

from warmturn.transfer.vllm.beside_store import MultiConnector  # noqa: E402
from warmturn.transfer.vllm.connector import WarmturnConnector  # noqa: E402

__all__ = ["MultiConnector", "WarmturnConnector"]
