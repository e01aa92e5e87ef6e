"""Messages, tools, tasks, the tree and the protocols. Nothing here imports a heavy library."""
