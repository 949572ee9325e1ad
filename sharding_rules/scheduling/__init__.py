"""A whole program: its graph, each op's candidates, the solver and the memory estimate.

It is plain Python and NumPy over shapes, and knows nothing of jaxprs.
"""
