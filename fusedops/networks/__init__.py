"""Runs the known methods of a network in fused form. Private: `fusedops.accelerate` and the drop-in are the ways in.

The modules here are the engine, which knows no family. families/ has a folder for each. docs/extending.md shows a
call's way through them.
"""
