"""Replays a function of tensors as a CUDA graph. Private, and knows no network.

policy.py decides when to capture, slots.py keeps the graphs and their memory, and cuda.py makes the calls to CUDA.
"""
