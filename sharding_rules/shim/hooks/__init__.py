"""The hooks, one file for each part of JAX. A diverted function's hook takes it as `stock`."""
