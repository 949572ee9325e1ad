"""Reports of what moves in a program, and why."""
