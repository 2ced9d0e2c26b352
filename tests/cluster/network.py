"""Several hosts on one machine: network namespaces, joined by a bridge that is inside the first of them."""

import ctypes
import secrets
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.cluster.processes import PATIENCE_SECONDS

_CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self, name: str, number: int, cleanup: ExitStack) -> None:
        self.name, self.address = name, f"192.0.2.{number}"
        self.namespace = f"shardline-test-{secrets.token_hex(4)}-{name}"
        naming = f'echo {name} > /proc/sys/kernel/hostname && exec "$@"'
        self.command = ("ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", naming, "sh")
        if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", self.namespace]).returncode:
            pytest.skip("needs iproute2, and the privilege to make network namespaces")
        cleanup.callback(subprocess.run, ["ip", "netns", "delete", self.namespace], check=True)
        if subprocess.run([*self.command, "true"]).returncode:
            pytest.skip("needs the privilege to give a process its own host name")
        self.ip("link set lo up")

    def ip(self, command: str) -> None:
        subprocess.run(["ip", "-n", self.namespace, *command.split()], check=True)

    def connect(self, port: int) -> socket.socket:
        """A socket stays in the namespace of the thread that made it."""

        def from_inside() -> socket.socket:
            with open(f"/run/netns/{self.namespace}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
            return socket.create_connection((self.address, port), PATIENCE_SECONDS)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(from_inside).result()


class Network:
    """Cuts are silent: packets vanish, and no interface goes down."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._hosts: list[Host] = []
        self.hub = hub = Host("hub", 1, cleanup)
        hub.ip("link add switch address 02:00:00:00:00:01 type bridge")  # Or its address would follow its ports.
        hub.ip(f"address add {hub.address}/24 dev switch")
        hub.ip("link set switch up")

    def add_host(self, name: str) -> Host:
        host = Host(name, 2 + len(self._hosts), self._cleanup)
        self._hosts.append(host)
        self.hub.ip(f"link add to-{name} type veth peer name eth0 netns {host.namespace}")
        self.hub.ip(f"link set to-{name} master switch up")
        host.ip(f"address add {host.address}/24 dev eth0")
        host.ip("link set eth0 up")
        return host

    def unplug(self, host: Host) -> None:
        self.hub.ip(f"link set to-{host.name} nomaster")

    def separate(self, *hosts: Host) -> None:
        """These lose each other, and still reach all the rest."""
        for host in hosts:
            self.hub.ip(f"link set to-{host.name} type bridge_slave isolated on")

    def restore(self) -> None:
        for host in self._hosts:
            self.hub.ip(f"link set to-{host.name} master switch")
            self.hub.ip(f"link set to-{host.name} type bridge_slave isolated off")
