"""The in-process store behind `Client("memory://")`. Other clients never import this."""
