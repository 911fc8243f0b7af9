"""The methods that applications call, the life cycle, and the two runners of steps."""
