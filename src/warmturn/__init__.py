"""KV-cache-centric serving for agent workloads.

The command line, the HTTP routes and the file formats are the public interface. Of the Python names, only
those here and in `warmturn.api`, `warmturn.connector` and `warmturn.vllm` are public. The rest may change.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
