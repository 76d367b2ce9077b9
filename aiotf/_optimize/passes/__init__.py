"""One pass a file. Each changes a draft in place, and leaves alone whatever it does not understand."""
