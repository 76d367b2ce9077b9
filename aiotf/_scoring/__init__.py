"""The engine of `aiotf predict`: takes records from files through a model to other files, and saves its progress."""
