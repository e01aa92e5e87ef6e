"""BFCL, version 4, as suites. Its data and its code come from the user's copy."""
