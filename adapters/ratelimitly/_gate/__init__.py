"""The shells around the core's `StrategyGate`. `ratelimitly.flow` publishes them."""
