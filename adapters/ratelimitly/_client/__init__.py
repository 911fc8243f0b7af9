"""The methods that applications call, written once for sync and once for async."""
