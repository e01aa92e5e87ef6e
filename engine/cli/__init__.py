"""The `toolgrove` command."""
