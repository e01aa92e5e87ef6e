"""Have a model write queries for sampled APIs."""
