"""The only code that imports `jax._src`, or knows JAX's version. `hooks` lists every patch."""
