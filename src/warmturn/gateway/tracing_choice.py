"""Whether the environment asks for spans. A cluster may set these variables for every pod, so none stops a router."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmturn.gateway.tracing import Tracing

log = logging.getLogger(__name__)

_PROTOCOL = "http/protobuf"


def tracing_if_asked() -> "Tracing | None":
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").replace(" ", "").lower().split(",")
    is_asked = "otlp" in exporters or (exporters == [""] and _otlp_setting("ENDPOINT"))
    if not is_asked or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if _otlp_setting("PROTOCOL") not in ("", _PROTOCOL):
        log.warning(
            "no spans are sent: set OTEL_EXPORTER_OTLP_PROTOCOL to %s, which is usually on port 4318", _PROTOCOL
        )
        return None
    try:
        from warmturn.gateway.tracing import Tracing
    except ImportError:
        log.warning("no spans are sent: install warmturn with its `tracing` extra")
        return None
    return Tracing()


def _otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
