"""Noticing that the link to another worker of the gang is cut, while both still reach the coordinator.

The collectives cannot tell: they must wait half an hour for a rank that is slow to load. So each rank keeps an idle
connection to each other worker. The kernels at both ends keep it alive, however busy or slow the processes are.
"""

import socket
import sys
from contextlib import suppress

from shardline.system.ports import host_of


def watch_peer(address: str, seconds: float) -> None:
    """Returns when the peer exits, which is the coordinator's business. Raises OSError if it is out of reach."""
    with socket.create_connection((host_of(address), int(address.rsplit(":", 1)[1])), seconds) as connection:
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
        with suppress(ConnectionResetError):
            connection.recv(1)
