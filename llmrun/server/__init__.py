"""The HTTP server. Only `protocols` depends on an API's wire format. See docs/server.md."""
