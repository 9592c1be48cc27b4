import sys

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # `fusedops build` is for Linux.
