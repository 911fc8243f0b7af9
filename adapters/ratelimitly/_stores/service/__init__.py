"""The RateLimitly service as a store: the driver and its sockets, DNS, and debts."""
