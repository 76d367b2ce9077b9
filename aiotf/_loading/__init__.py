"""Opens a session on a model's files, or says what is wrong with them. It runs on the worker that loads the model."""
