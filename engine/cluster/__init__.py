"""Ray: the session, the model deployment, and each job's actors."""
