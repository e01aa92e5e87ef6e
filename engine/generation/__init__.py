"""Have a model write queries for tools, and sift them."""
