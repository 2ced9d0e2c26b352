"""Traefik before a Service's pods, both as an Ingress and as kube-proxy. It learns of each change a second late."""

import contextlib
import json
import threading
from types import SimpleNamespace

from tests.deploy.control_plane import free_ports, running

_LAG_SECONDS = 1


@contextlib.contextmanager
def proxy(node, service):
    """Yields its ports: `ingress` proxies requests, and `http` and `grpc` proxy connections."""
    ports = dict(zip(("ingress", "http", "grpc"), free_ports(3), strict=True))
    (folder := node.folder / "routes").mkdir()
    stopping = threading.Event()

    def follow():
        written = None
        while True:
            routes = _routes(node.endpoints(service))
            if stopping.wait(_LAG_SECONDS):
                return
            if routes != written:
                (draft := node.folder / "routes.draft").write_text(json.dumps(written := routes))
                draft.replace(folder / "routes.yaml")

    flags = [f"--entrypoints.{name}.address=127.0.0.1:{port}" for name, port in ports.items()]
    flags += [f"--providers.file.directory={folder}", "--providers.providersthrottleduration=100ms"]
    flags += ["--global.checknewversion=false", "--global.sendanonymoususage=false"]
    with running(node.folder, "traefik", *flags):
        (follower := threading.Thread(target=follow)).start()
        try:
            yield SimpleNamespace(**ports)
        finally:
            stopping.set()
            follower.join()


def _routes(pods):
    def servers(key, scheme, port):
        return {"servers": [{key: f"{scheme}127.0.0.1:{pod.ports[port]}"} for pod in pods]}

    connections = {"http": 8000, "grpc": 50051}
    ingress = {"entryPoints": ["ingress"], "rule": "PathPrefix(`/v1`)", "service": "api", "middlewares": ["next"]}
    return {
        "http": {
            "routers": {"api": ingress},
            "services": {"api": {"loadBalancer": servers("url", "https://", 8000) | {"serversTransport": "any"}}},
            # As ingress-nginx does by default: try another pod if one cannot be reached, and check no certificate.
            "middlewares": {"next": {"retry": {"attempts": 10}}},
            "serversTransports": {"any": {"insecureSkipVerify": True}},
        },
        "tcp": {
            "routers": {name: {"entryPoints": [name], "rule": "HostSNI(`*`)", "service": name} for name in connections},
            "services": {name: {"loadBalancer": servers("address", "", port)} for name, port in connections.items()},
        },
    }
