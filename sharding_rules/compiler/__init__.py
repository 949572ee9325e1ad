"""Jaxprs in and out: typing an op, and lowering it as its plan says."""
