"""Our plug-in beside one of vLLM's own stores, such as its disk connector."""

import errno
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector

from warmturn.common.errors import UsageError
from warmturn.common.units import format_bytes
from warmturn.transfer.vllm.connector import WarmturnConnector

log = logging.getLogger(__name__)

# vLLM finds the class of each child's figures by its name alone.
KVConnectorFactory.register_connector(
    WarmturnConnector.__name__, WarmturnConnector.__module__, WarmturnConnector.__name__
)
# The disk connector warns whenever its hit is not the one that is loaded, which here is the usual case.
logging.getLogger("vllm.v1.simple_kv_offload.manager").addFilter(
    lambda record: "releasing the stale pin" not in str(record.msg)
)


class MultiConnector(multi_connector.MultiConnector):
    """Loads the longest hit, where vLLM's loads the first. vLLM looks for children only under this name."""

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        # From 0.36, `load_policy` can ask for vLLM's own choice, which also goes by length.
        if self._kv_transfer_config.get_from_extra_config("load_policy", None):
            chosen: tuple[int | None, bool] = super().get_num_new_matched_tokens(request, num_computed_tokens)
            return chosen
        # A request that found no blocks is asked about again, and its hits may have changed.
        self._requests_to_connector.pop(request.request_id, None)
        hits = [child.get_num_new_matched_tokens(request, num_computed_tokens) for child in self._connectors]
        lengths = [tokens for tokens, _ in hits]
        if None in lengths:
            return None, False
        if not any(lengths):
            return 0, False
        # Of equal hits the first is loaded, so the quickest child is listed first.
        longest = lengths.index(max(lengths))
        self._requests_to_connector[request.request_id] = longest
        tokens, is_async = hits[longest]
        return tokens, is_async

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        with ExitStack() as files:
            for child in self._connectors:
                handler = getattr(child, "worker_handler", None)
                if getattr(handler, "disk_mode", False):
                    files.enter_context(_nameless_file(handler))
            super().register_kv_caches(kv_caches)


@contextmanager
def _nameless_file(handler: Any) -> Iterator[None]:
    """The disk connector opens its file meanwhile, in a new private folder that is then removed.

    So it replaces no file of anyone's, and the kernel frees its space however the worker ends.
    """
    path = Path(handler.disk_path).expanduser()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{path.name}-", dir=path.parent, ignore_cleanup_errors=True) as folder:
        handler.disk_path = str(Path(folder, "kv"))
        if not handler.use_page_cache and not _takes_direct_io(Path(folder)):
            log.warning("%s takes no direct I/O, so the disk tier goes through the page cache", path.parent)
            handler.use_page_cache = True
        yield
        for file in Path(folder).iterdir():
            _reserve_space(file, path.parent)


def _takes_direct_io(folder: Path) -> bool:
    probe = folder / "probe"
    try:
        os.close(os.open(probe, os.O_CREAT | os.O_WRONLY | os.O_DIRECT, 0o600))
    except OSError:
        return False
    finally:
        probe.unlink(missing_ok=True)
    return True


def _reserve_space(file: Path, disk: Path) -> None:
    """The file is sparse. A write that found the disk full would leave its blocks pinned on the device for good."""
    size = file.stat().st_size
    try:
        # Where a file system cannot reserve, libc would write to every block instead. With O_DIRECT it gives up.
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_DIRECT), "wb", buffering=0) as opened:
            os.posix_fallocate(opened.fileno(), 0, size)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UsageError(f"{disk} has no room for a disk tier of {format_bytes(size)}") from error
        log.warning("%s cannot reserve the disk tier's %s, so keep that much free", disk, format_bytes(size))
