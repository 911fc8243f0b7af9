"""Writers that batch records, pace them with a flow-control strategy and retry failures."""

from ratelimitly_core.flow import (
    AsyncSinkWriterConfiguration,
    RetryLater,
    SinkError,
    SinkStatistics,
)

from ._quota import Quota
from ._undelivered import undelivered_records
from ._writers import AsyncSinkWriter, SinkWriter

__all__ = [
    "AsyncSinkWriter",
    "AsyncSinkWriterConfiguration",
    "Quota",
    "RetryLater",
    "SinkError",
    "SinkStatistics",
    "SinkWriter",
    "undelivered_records",
]
