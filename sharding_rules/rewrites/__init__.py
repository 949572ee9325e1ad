"""Other forms of parts of a program, and the driver that chooses among them."""
