"""The vLLM plug-in: `"kv_connector_module_path": "warmturn.vllm"`. It imports only inside vLLM's environment."""

from warmturn.transfer.vllm.connector import WarmturnConnector

__all__ = ["WarmturnConnector"]
