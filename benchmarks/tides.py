"""The tool of `startup.py`. It imports nothing, since a run reads all the code that a tool's file leads to."""


def high_tide(harbour: str) -> str:
    """The time of the next high tide."""
    return f"High tide in {harbour} is at noon."
