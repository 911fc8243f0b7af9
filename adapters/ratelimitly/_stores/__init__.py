"""Where decisions come from. `base.py` has the interface, and `choice.py` picks a store."""
