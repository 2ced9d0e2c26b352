import pytest

from tests.checkpoints import save_random_checkpoint
from tests.deploy.control_plane import control_plane, make_certificate
from tests.deploy.node import Node
from tests.deploy.release import KEYS, Release


@pytest.fixture(scope="package")
def kubernetes(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """A folder that holds the checkpoint `tiny`."""
    folder = tmp_path_factory.mktemp("models")
    save_random_checkpoint(folder / "tiny", "llama", tokenizer=True)
    return folder


@pytest.fixture
def release(kubernetes, models, tmp_path):
    namespace = kubernetes.new_namespace()
    certificate, key = make_certificate(
        tmp_path, "DNS:localhost", "DNS:shardline-join", f"DNS:shardline.{namespace}.svc"
    )
    files = {"tls.crt": certificate.read_text(), "ca.crt": certificate.read_text(), "tls.key": key.read_text()}
    with Node(kubernetes, namespace, tmp_path, claims={"models": models}) as node:
        for name, data in {"keys": KEYS, "certificate": files}.items():
            node.call("secrets", "POST", {"metadata": {"name": name}, "stringData": data})
        yield Release(kubernetes, namespace, node, certificate)
