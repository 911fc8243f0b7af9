"""The environment variables that clients read, and that a local cluster hands out."""

KEY_VARIABLE = "RATELIMITLY_AUTH_KEY"
DNS_SERVER_VARIABLE = "RCLIENT_DNS_SERVER"
