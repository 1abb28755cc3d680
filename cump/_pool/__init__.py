"""Pools and actors: the Python faces of the task engine in csrc/pool."""
