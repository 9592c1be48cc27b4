import asyncio
import os
import subprocess
import sys
import threading
import types

import pytest

from fusedops.graphs import threads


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


@pytest.fixture(params=["asyncio", "uvloop"])
def server(request, monkeypatch):
    """Runs a coroutine on an event loop in another thread. Of earlier tests' threads, only AnyIO's are seen."""
    earlier, started = [thread for thread in threading.enumerate() if "AnyIO" not in thread.name], []

    def frames():
        new = {thread.ident for thread in threading.enumerate() if thread not in earlier}
        return {ident: frame for ident, frame in sys._current_frames().items() if ident in new}

    async def serve(ready):
        started.extend([asyncio.get_running_loop(), asyncio.Event()])
        ready.set()
        await started[1].wait()

    monkeypatch.setattr(threads, "sys", types.SimpleNamespace(_current_frames=frames))
    ready = threading.Event()
    thread = threading.Thread(target=pytest.importorskip(request.param).run, args=[serve(ready)])
    thread.start()
    ready.wait()
    yield lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, started[0])
    started[0].call_soon_threadsafe(started[1].set)
    thread.join()


def test_a_server_does_no_work_while_it_is_held(server):
    in_a_worker, done = pytest.importorskip("anyio.to_thread").run_sync, threading.Event()
    server(in_a_worker(int)).result()
    while not threads.can_be_held():  # The worker is on its way back to its queue.
        done.wait(0.01)
    assert threads.might_use_gpu()
    with threads.holding() as are_held:
        request = server(in_a_worker(done.set))
        assert are_held
        assert not done.wait(0.2)
    request.result(10)
    assert done.is_set()


@pytest.mark.parametrize("busy", ["worker", "loop"])
def test_a_busy_server_cannot_be_held(server, busy):
    in_a_worker = pytest.importorskip("anyio.to_thread").run_sync
    begun, may_end = threading.Event(), threading.Event()

    def work():
        begun.set()
        may_end.wait()

    async def handle():
        await in_a_worker(work) if busy == "worker" else work()

    request = server(handle())
    begun.wait()
    try:
        with threads.holding() as are_held:
            assert not are_held
    finally:
        may_end.set()
    request.result(10)


GRADIO = """
import gradio
from fusedops.graphs import threads

def hold(_):
    with threads.holding() as are_held:
        return threads.might_use_gpu() and are_held

page = gradio.Interface(hold, "text", "checkbox", api_name="hold")
print(page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)[1], flush=True)
page.block_thread()
"""


def test_a_real_gradio_server_can_be_held(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    pytest.importorskip("gradio")
    with subprocess.Popen([sys.executable, "-c", GRADIO], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("http")).strip()
            client = pytest.importorskip("gradio_client").Client(address, verbose=False)
            assert client.predict("", api_name="/hold") is True
        finally:
            server.terminate()
