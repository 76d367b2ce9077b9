"""Reads GraphDefs: their nodes, who calls what, and what a run writes, blocks on or loops over.

It needs the registry of ops, but no thread and no session, and it changes nothing that it is given.
"""
