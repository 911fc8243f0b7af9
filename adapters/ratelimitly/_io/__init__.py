"""Sockets, lookups and time: the driver, and the life cycle that binds one to a client."""
