"""What patches JAX: the table of hooks, the hooks, and the one file that knows JAX's privates."""
