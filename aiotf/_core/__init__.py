"""Concurrency, with no TensorFlow and no NumPy: jobs, the threads that run them, and lifetimes.

Any thread may call it. Three rules hold here, and in every layer that builds on it:

- The state of jobs, lines, pools and lifetimes is read and written under `lock.LOCK`. What is slow to change, such as
  a graph or the loading of the library, has a lock of its own.
- Only a `Job`'s own methods write its state, and only a `Lifetime`'s own methods write that of the lifetime.
- A finalizer only calls `reaper.defer`. The garbage collector may run it in the middle of anything.
"""

from aiotf._core import shutdown  # noqa: F401  # registers what happens at exit
