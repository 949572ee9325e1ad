"""For each family of ops: the exact result spec, and values and gradients against one device."""
