"""Each runtime's primitives, and the pool of drivers that lets threads share a client."""
