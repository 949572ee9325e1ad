"""The seconds and the memory of a strategy, a reshard and a schedule on a machine."""
