"""The parts of the installed conformance suite that other tests borrow."""

from ratelimitly.testing.conformance._instruments import Resolver, Stopwatch, Tap, native_sleep
from ratelimitly.testing.conformance._world import ORDERS, PATIENT, PROMPT

__all__ = ["ORDERS", "PATIENT", "PROMPT", "Resolver", "Stopwatch", "Tap", "native_sleep"]
