"""The search for a strategy for every op of a graph. It knows nothing of jaxprs."""
