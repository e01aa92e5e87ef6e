"""The HTTP service and its pages. It runs in any ASGI server; `engine.cluster` puts it behind Ray Serve."""
