"""Writes a session's variables and tables as a checkpoint or a SavedModel, and restores a checkpoint.

It runs on a background thread, since it may have to wait for runs that hold every worker.
"""
