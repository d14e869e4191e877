"""`isocost lab`."""

import os
import socket
import webbrowser
from threading import Thread

from isocost.messages import lab as messages

_LOOPBACK = "127.0.0.1"
_MOST_PORT = 65535


def open_lab(*, port: int = 8642, browser: bool = True) -> None:
    """Explore plans in a local page, until Ctrl-C. Only this machine can reach it.

    Args:
        port: The port to listen on. 0 takes any that is free.
        browser: Open the page in your browser.
    """
    import uvicorn

    from isocost.lab.app import make_app

    with listen(port) as listener:
        server = uvicorn.Server(uvicorn.Config(make_app(), log_level="warning", ws="none"))
        address = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/"
        print(f"The lab is at {address} until you press Ctrl-C.", flush=True)
        if browser:
            # A text browser would hold up the server that it is waiting for.
            Thread(target=webbrowser.open, args=[address], daemon=True).start()
        server.run([listener])


def listen(port: int) -> socket.socket:
    if not 0 <= port <= _MOST_PORT:
        raise messages.lab_port_out_of_range(port, _MOST_PORT)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise messages.lab_cannot_listen(port, os.strerror(error.errno or 0)) from error
    # asyncio sets this only on sockets of its own making. Without it, a reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
