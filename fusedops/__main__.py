import os
import sys

# `python -m` puts the current folder on the path. In a checkout that is being scanned, none of it may be imported.
if sys.path and sys.path[0] in ("", os.getcwd()):
    del sys.path[0]

from fusedops.cli import main

sys.exit(main())
