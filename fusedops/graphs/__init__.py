"""Replays a function of tensors as a CUDA graph. Private, and knows no network.

keys.py says which calls may share a graph, and policy.py when to capture, keep, evict or give up. Both are pure.
slots.py keeps the graphs and carries those decisions out, and only cuda.py calls CUDA.
"""
