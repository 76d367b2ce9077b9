"""Which models and versions serve. It runs on the loop, but for looks at folders, and other threads may read it."""
