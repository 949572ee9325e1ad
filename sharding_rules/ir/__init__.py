"""What the other parts share, with nothing of JAX: shardings, rules, strategies and graphs."""
