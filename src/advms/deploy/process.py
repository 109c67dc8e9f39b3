"""Running the application under uvicorn until a signal asks it to stop."""

import logging
import signal
import socket
import warnings
from collections.abc import Callable
from types import FrameType

import uvicorn

from advms.deploy.app import App
from advms.deploy.connections import Connection


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], object]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again afterwards, which makes an orderly stop look like a kill.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run(app: App, bound: socket.socket, client_timeout: float, on_ready: Callable[[], object]) -> None:
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        workers=1,
        timeout_keep_alive=client_timeout,  # type: ignore[arg-type]
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    # A malformed upload is for its sender to hear about, and should not fill the log.
    logging.getLogger("python_multipart").setLevel(logging.ERROR)
    with app.running(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        _Server(config, on_ready).run([bound])
