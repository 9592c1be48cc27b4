"""Times one image in a plain script, a real Jupyter kernel and a real Gradio server, as written and accelerated.

The milliseconds are the generator's own, by wall clock, without the front end's. It needs ipykernel and gradio.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable

import torch
from families import DEVICE, WRAPPERS, load_sides, milliseconds, running
from generation import prepare

_WARM_UPS, _CALLS = 12, 21
Timer = Callable[[str], float]  # Makes one image on this side.


def _timer(checkout: str, family: str, pixels: int) -> Timer:
    load_sides(checkout, family, alone=True)
    networks = prepare(family, pixels)

    def one_image(side: str) -> float:
        z = torch.randn(1, 512, device=DEVICE)
        with running(side):
            return milliseconds(lambda: networks.generate(z), 1, 0)

    return one_image


def _report(place: str, timer: Timer) -> None:
    times = {side: [timer(side) for _ in range(_WARM_UPS + _CALLS)] for side in ("ops", "accelerated")}
    medians = {side: round(statistics.median(found[_WARM_UPS:]), 2) for side, found in times.items()}
    print(json.dumps({"place": place, **medians}), flush=True)


def here(place: str, checkout: str, family: str, pixels: int) -> None:
    _report(place, _timer(checkout, family, pixels))


def serve(checkout: str, family: str, pixels: int) -> None:
    import gradio

    page = gradio.Interface(_timer(checkout, family, pixels), "text", "number", api_name="image")
    _, address, _ = page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    print(address, flush=True)
    page.block_thread()  # As `launch` does by default.


def _in_gradio(program: str) -> None:
    """Like a browser, the client is another process than the server."""
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    import gradio_client

    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout or () if line.startswith("http")).strip()
            client = gradio_client.Client(address, verbose=False)
            _report("Gradio", lambda side: float(client.predict(side, api_name="/image")))
        finally:
            server.terminate()


def _in_a_notebook(cell: str) -> None:
    from jupyter_client.manager import KernelManager

    with tempfile.TemporaryDirectory() as folder:
        manager = KernelManager(transport="ipc", ip=f"{folder}/kernel", connection_file=f"{folder}/kernel.json")
        manager.start_kernel(env={**os.environ, "IPYTHONDIR": folder})
        try:
            notebook = manager.client()
            notebook.start_channels()
            notebook.wait_for_ready(60)
            notebook.execute_interactive(cell)
            notebook.stop_channels()
        finally:
            manager.shutdown_kernel(now=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("family", choices=WRAPPERS)
    parser.add_argument("--pixels", type=int, default=1024)
    options = parser.parse_args()
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).absolute().parent)!r}); import servers; servers."
    network = options.checkout, options.family, options.pixels
    subprocess.run([sys.executable, "-c", f"{start}here{('script', *network)!r}"], check=True)
    _in_a_notebook(f"{start}here{('Jupyter', *network)!r}")
    _in_gradio(f"{start}serve{network!r}")


if __name__ == "__main__":
    main()
