"""Makes one run of a session stoppable, which the C API does not offer. It runs on workers.

`means.py` is the way in. It also applies the guard against oneDNN's residual kernel, which needs the same copies.
"""
