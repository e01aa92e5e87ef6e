"""Judge runs, store the verdicts, and work out rates with their intervals."""
