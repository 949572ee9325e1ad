"""What a job on several hosts needs before its first step: a mesh, shardings and its data."""
