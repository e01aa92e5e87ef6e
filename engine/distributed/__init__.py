"""Ray: the cluster, the model deployment and the pool of search actors."""
