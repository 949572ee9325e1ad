"""What is added to a program while it is traced: reshards, pins and our own primitives."""
