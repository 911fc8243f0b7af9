"""Bytes to values and back, for both directions. Internal: docs/wire-format.md has the layout."""
