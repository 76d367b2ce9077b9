"""The processes of `aiotf serve`: their ports, their signals and their workers."""
