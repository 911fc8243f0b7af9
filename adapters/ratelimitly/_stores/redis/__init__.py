"""The Redis store. `store.py` is the way in."""
