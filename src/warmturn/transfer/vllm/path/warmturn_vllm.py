"""With this folder on PYTHONPATH, vLLM finds the plug-in, and none of the packages that are installed beside it."""

import importlib.util
import sys
from pathlib import Path

if "warmturn" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("warmturn", Path(__file__).parents[3] / "__init__.py")
    assert _spec is not None and _spec.loader is not None
    sys.modules["warmturn"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["warmturn"])

from warmturn.vllm import MultiConnector, WarmturnConnector

__all__ = ["MultiConnector", "WarmturnConnector"]
