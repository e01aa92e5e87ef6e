"""Make and read training data. Nothing here loads torch."""
