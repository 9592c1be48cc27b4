"""Stands in the place of nvcc, g++ and gcc. It starts once for each file, so it imports little."""
