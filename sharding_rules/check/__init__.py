"""`python -m sharding_rules check`, which compares the devices at hand with one of them."""
