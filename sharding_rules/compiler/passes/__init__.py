"""Passes that retype a jaxpr just before it is lowered. The types that users see do not change."""
