"""The CPU's kernels. They take addresses and check nothing: `program/` lays out all that they read and write.

Numba's cache notices edits only in the file of the kernel that Python calls. Delete `__pycache__` after any other.
"""
