"""`optimize=True`: rewrites a copy of a signature's nodes, on the worker that loads the model."""
