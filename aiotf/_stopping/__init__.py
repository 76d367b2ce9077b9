"""Makes one run of a session stoppable, which the C API does not offer. It runs on workers."""
