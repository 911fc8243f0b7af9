"""Puts the loopback guard into each Python process that a test starts."""

import gc

import loopback_guard

loopback_guard.install()
gc.set_threshold(10_000)  # as in conftest.py: most of these processes do little but import
