"""The HTTP service and its pages. It runs in any ASGI server; `engine.distributed` puts it behind Ray Serve."""
