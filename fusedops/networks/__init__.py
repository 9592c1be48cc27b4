"""Fused forms of the known generators' methods. Private: `fusedops.accelerate` and the drop-in are the ways in.

Importing this package imports no torch, so that `fusedops scan` can use its table.
"""
