"""A real Kubernetes control plane on loopback: etcd, the API server and the workload controllers. It has no nodes."""

import contextlib
import json
import secrets
import socket
import ssl
import subprocess
import urllib.request

from tests.deploy.chart import helm
from tests.programs import program
from tests.serving import wait_until


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def make_certificate(folder, *names):
    """Writes tls.key and a tls.crt that is its own authority."""
    folder.mkdir(exist_ok=True)
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt"
    subject = ["-subj", f"/CN={secrets.token_hex(4)}", "-addext", f"subjectAltName={','.join(names)}"]
    subprocess.run([*request.split(), *subject], cwd=folder, check=True, capture_output=True)
    return folder / "tls.crt", folder / "tls.key"


@contextlib.contextmanager
def running(folder, name, *flags):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen([program(name), *flags], stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class ControlPlane:
    def __init__(self, folder, port, certificate):
        self.url, self.token = f"https://127.0.0.1:{port}", secrets.token_hex()
        self._trust = ssl.create_default_context(cafile=certificate)
        self._cache = folder / "kubectl"
        self.kubeconfig = folder / "kubeconfig"
        config = {
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def call(self, path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        with urllib.request.urlopen(request, context=self._trust, timeout=60) as reply:
            return json.load(reply) if reply.headers.get_content_type() == "application/json" else reply.read()

    def has(self, path):
        with contextlib.suppress(OSError):
            return self.call(path)

    def kubectl(self, *args, objects=None):
        command = [program("kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._cache}", *map(str, args)]
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects or ())})
        return subprocess.run(command, input=listing, capture_output=True, text=True)

    def helm(self, namespace, *args, values=None):
        done = helm(*args, f"--kubeconfig={self.kubeconfig}", f"--namespace={namespace}", values=values)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def new_namespace(self, standard="restricted"):
        """One that holds pods to a Pod Security Standard."""
        labels = {f"pod-security.kubernetes.io/{mode}": standard for mode in ("enforce", "warn")}
        created = self.call("/api/v1/namespaces", "POST", {"metadata": {"generateName": "test-", "labels": labels}})
        name = created["metadata"]["name"]
        self.call(f"/api/v1/namespaces/{name}/serviceaccounts", "POST", {"metadata": {"name": "default"}})
        return name


@contextlib.contextmanager
def control_plane(folder):
    etcd_port, peer_port, port = free_ports(3)
    store = f"http://127.0.0.1:{etcd_port}"
    certificate, key = make_certificate(folder, "IP:127.0.0.1")
    plane = ControlPlane(folder, port, certificate)
    (folder / "tokens").write_text(f"{plane.token},admin,admin,system:masters\n")
    etcd = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        "--unsafe-no-fsync",
    ]
    api_server = [
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        "--token-auth-file=tokens",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--advertise-address=192.0.2.1",  # Loopback is refused. With no reconciler, nothing uses it.
        "--endpoint-reconciler-type=none",
    ]
    controllers = [
        f"--kubeconfig={plane.kubeconfig}",
        "--controllers=deployment,replicaset,statefulset",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    with running(folder, "etcd", *etcd), running(folder, "kube-apiserver", *api_server) as server:
        wait_until(lambda: plane.has("/readyz") or server.poll() is not None, "the API server")
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()
        with running(folder, "kube-controller-manager", *controllers):
            yield plane
