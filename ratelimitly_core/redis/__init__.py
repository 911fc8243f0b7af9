"""What the Redis store decides: its script, the calls of that script, and what replies mean."""
