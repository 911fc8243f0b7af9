"""Clients on a simulated network. The trio one is in `ratelimitly.testing.trio`.

The simulation and its faults come from `ratelimitly_core.testing`.
"""

from ._sync import SimulatedClient

__all__ = ["SimulatedClient"]
