"""Scripts that run TensorFlow's own Python, in a process of their own, to say what the right answers are."""
