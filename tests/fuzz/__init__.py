"""Random programs, checked against the laws. `python -m tests.fuzz` runs them."""
