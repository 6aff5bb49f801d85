"""The KV connector as a library. docs/connector.md describes it."""

from typing import TYPE_CHECKING, Any

from warmturn.transfer.errors import TransferError
from warmturn.transfer.plan.tables import BlockTable
from warmturn.transfer.protocol.greeting import Terms
from warmturn.transfer.protocol.lease import Lease, Ticket
from warmturn.transfer.protocol.lender import Loan
from warmturn.transfer.rank import Rank
from warmturn.transfer.reader import Pulled, Reader
from warmturn.transfer.source import Source
from warmturn.transfer.transports.host import HostMemory
from warmturn.wire.kv import SessionTurn
from warmturn.wire.layouts import Blocks, Heads, Layout, Shard, Strides

if TYPE_CHECKING:
    from warmturn.transfer.device.memory import DeviceMemory as DeviceMemory

# And `DeviceMemory`, which loads PyTorch and Triton when it is named.
__all__ = [
    "BlockTable", "Blocks", "Heads", "HostMemory", "Layout", "Lease", "Loan", "Pulled", "Rank", "Reader", "SessionTurn",
    "Shard", "Source", "Strides", "Terms", "Ticket", "TransferError",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name != "DeviceMemory":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from warmturn.transfer.device.memory import DeviceMemory

    return DeviceMemory
