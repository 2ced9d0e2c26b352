from pathlib import Path

import pytest

from shardline.errors import ConfigError
from shardline.system.tls import read_certificates, read_key_pair
from tests.certificates import issue, openssl


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    server = issue(folder)
    issue(folder, "other")
    issue(folder, "rsa", ("-newkey", "rsa:2048"))
    issue(folder, "p384", ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-384"))
    issue(folder, "p521", ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-521"))
    issue(folder, "ed25519", ("-newkey", "ed25519"))
    certificate, key = Path(server.certfile).read_text(), Path(server.keyfile).read_text()
    (folder / "both.pem").write_text(f"Bag Attributes: é\n{key}{certificate}")
    (folder / "empty.pem").write_text("")
    for name, text in (("damaged.pem", certificate), ("damaged.key", key)):
        lines = text.splitlines(keepends=True)
        (folder / name).write_text("".join(lines[:1] + lines[2:]))
    openssl("x509", "-in", server.certfile, "-outform", "der", "-out", folder / "server.der")
    for name, form in (("locked.key", ()), ("old-locked.key", ("-traditional",))):
        openssl("pkey", "-in", server.keyfile, *form, "-aes128", "-passout", "pass:secret", "-out", folder / name)
    return folder


def read(folder, certfile, keyfile):
    return read_key_pair(str(folder / certfile), keyfile and str(folder / keyfile), "--cert", "--key")


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", " \n\n  ")])
def test_a_file_reads_the_same_however_it_was_saved(folder, tmp_path, encoding, line_end):
    for name in ("server.pem", "server.key"):
        (tmp_path / name).write_bytes((folder / name).read_text().replace("\n", line_end).encode(encoding))
    assert read(tmp_path, "server.pem", "server.key") == read(folder, "server.pem", "server.key")


@pytest.mark.parametrize("name", ["rsa", "server", "p384"])
@pytest.mark.parametrize("form", [(), ("-traditional",)])
def test_the_kinds_of_key_that_grpc_takes(folder, name, form):
    openssl("pkey", "-in", folder / f"{name}.key", *form, "-out", folder / "converted.key")
    assert read(folder, f"{name}.pem", "converted.key").key == (folder / "converted.key").read_bytes()


def test_the_key_may_be_in_the_certificates_file(folder):
    pair = read(folder, "both.pem", None)
    assert (pair.certificate, pair.key) == ((folder / "server.pem").read_bytes(), (folder / "server.key").read_bytes())
    assert "PRIVATE" not in repr(pair)


@pytest.mark.parametrize(
    ("certfile", "keyfile", "message"),
    [
        ("server.pem", "other.key", "does not match.*--cert and --key"),
        ("server.pem", "rsa.key", "does not match"),
        ("p521.pem", "p521.key", "gRPC cannot use"),
        ("ed25519.pem", "ed25519.key", "gRPC cannot use"),
        ("server.key", "server.pem", "--cert .* no certificate"),
        ("server.pem", None, "no private key.* with --key"),
        ("server.pem", "missing.key", "--key: Cannot read .*No such file"),
        ("server.der", "server.key", "--cert .* not PEM"),
        ("empty.pem", "server.key", "--cert .* not PEM"),
        ("damaged.pem", "server.key", "--cert .* damaged"),
        ("server.pem", "damaged.key", "key is damaged"),
        ("server.pem", "locked.key", "has a password"),
        ("server.pem", "old-locked.key", "has a password"),
    ],
)
def test_a_bad_pair_is_explained(folder, certfile, keyfile, message):
    with pytest.raises(ConfigError, match=message):
        read(folder, certfile, keyfile)


def test_contents_given_for_a_path_are_not_repeated(folder):
    with pytest.raises(ConfigError, match="not its contents") as refusal:
        read_certificates((folder / "server.key").read_text(), "--cert")
    assert "BEGIN" not in str(refusal.value)
