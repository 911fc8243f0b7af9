"""What is done with a web request, whatever the framework. `ratelimitly.web` publishes it."""
