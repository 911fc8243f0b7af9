"""One set of primitives for each loop. Clients, gates and writers all use these."""
