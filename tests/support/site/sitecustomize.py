"""Puts the loopback guard into each Python process that a test starts."""

import loopback_guard

loopback_guard.install()
