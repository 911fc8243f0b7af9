"""Coverage-guided fuzz targets. Each module's `check(data)` asserts one invariant."""

TARGETS = (
    "key_text",
    "rate_text",
    "client_datagram",
    "server_datagram",
    "sealed_pdu",
    "engine_operations",
)
