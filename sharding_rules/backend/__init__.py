"""From a schedule to a jaxpr, and from each of its strategies to a `shard_map`."""
