"""Clients on a simulated network. The async ones are in the modules `asyncio` and `trio`.

The module `stateful` has a state machine for hypothesis. The simulation and its faults come from
`ratelimitly_core.testing`.
"""

from ._sync import SimulatedClient

__all__ = ["SimulatedClient"]
