"""Settings, one episode, and the folder that holds a run."""
