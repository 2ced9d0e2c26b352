"""NGINX before a Service's pods, both as an Ingress and as kube-proxy. It learns of each change a second late."""

import contextlib
import signal
import subprocess
import threading
from types import SimpleNamespace

from tests.deploy.control_plane import free_ports
from tests.programs import program

_LAG_SECONDS = 1
# As with ingress-nginx, a request goes to another pod only if it has not been sent. kube-proxy tries just one.
_CONFIG = """
load_module {modules}/ngx_stream_module.so;
daemon off; user root; pid nginx.pid; error_log nginx.log;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; scgi_temp_path scgi; uwsgi_temp_path uwsgi;
    keepalive_timeout 0;  # Unlike ingress-nginx, this reloads for each change, which would close idle connections.
    upstream api {{ {http_servers} keepalive 16; }}
    server {{
        listen 127.0.0.1:{ingress};
        location /v1 {{ proxy_pass https://api; proxy_http_version 1.1; proxy_set_header Connection ""; }}
    }}
}}
stream {{
    proxy_next_upstream off;
    upstream http {{ {http_servers} }}
    upstream grpc {{ {grpc_servers} }}
    server {{ listen 127.0.0.1:{http}; proxy_pass http; }}
    server {{ listen 127.0.0.1:{grpc}; proxy_pass grpc; }}
}}
"""


@contextlib.contextmanager
def proxy(node, service):
    """Yields its ports: `ingress` proxies requests, and `http` and `grpc` proxy connections."""
    ports = dict(zip(("ingress", "http", "grpc"), free_ports(3), strict=True))
    nginx, file, stopping = program("nginx"), node.folder / "nginx.conf", threading.Event()

    def config():
        pods, modules = node.endpoints(service), nginx.parents[1] / "lib" / "nginx" / "modules"
        http, grpc = (
            "".join(f"server 127.0.0.1:{pod.ports[port]} max_fails=0;" for pod in pods) or "server 127.0.0.1:1 down;"
            for port in (8000, 50051)
        )
        return _CONFIG.format(modules=modules, http_servers=http, grpc_servers=grpc, **ports)

    def follow():
        while (text := config()) and not stopping.wait(_LAG_SECONDS):
            if text != file.read_text():
                file.write_text(text)
                process.send_signal(signal.SIGHUP)

    file.write_text(config())
    with subprocess.Popen([nginx, "-p", node.folder, "-c", file, "-e", "nginx.log"]) as process:
        (follower := threading.Thread(target=follow)).start()
        try:
            yield SimpleNamespace(**ports)
        finally:
            stopping.set()
            follower.join()
            process.terminate()
