import os

import pytest


@pytest.mark.skipif(os.name != "posix", reason="it talks to the kernel through a socket in the file system")
def test_the_threads_of_a_real_jupyter_kernel_prevent_no_capture(tmp_path):
    client = pytest.importorskip("jupyter_client")
    manager = client.KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager.start_kernel(env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    try:
        notebook = manager.client()
        notebook.start_channels()
        notebook.wait_for_ready(60)
        cell = """
import threading
from fusedops.graphs import threads
assert threading.active_count() > 3 and not threads.might_use_gpu()
threading.Thread(target=threading.Event().wait, daemon=True).start()
assert threads.might_use_gpu()
"""
        assert notebook.execute_interactive(cell, timeout=60)["content"]["status"] == "ok"
        notebook.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
