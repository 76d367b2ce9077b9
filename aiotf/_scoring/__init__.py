"""The engine of `aiotf predict`: takes records from files through a model to other files, and saves its progress.

It runs on asyncio, and reads on a thread of its own. It prints nothing: what a user should know, it logs as a warning.
"""
