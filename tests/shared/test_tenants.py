"""The key file, and reading files again when they change."""

import asyncio
import logging
import os
from pathlib import Path

import pytest

from shardline.config.tenants import Tenant, key_digest, read_tenants
from shardline.errors import ConfigError
from shardline.system import reloading

STORED = Path(__file__).parents[1] / "stored" / "keys-v1.yaml"
SECRET = "secret-0123456789abcdef"


def digests(*keys):
    return frozenset(map(key_digest, keys))


def test_a_stored_key_file_opens_beside_the_keys_of_the_flag():
    assert read_tenants(["one\n", "two"], str(STORED)) == [
        Tenant("key-1", digests("one"), "operator"),
        Tenant("key-2", digests("two"), "operator"),
        Tenant("search", digests("search-0123456789abcdef", "search-fedcba9876543210"), weight=3),
        Tenant("nightly", digests("00000000000000001234"), "client", 0.5, 64, 200_000),
        Tenant("prometheus", digests("metrics-0123456789abcdef"), "metrics"),
        Tenant("admin", digests("admin-0123456789abcdef"), "operator"),
    ]


@pytest.mark.parametrize(
    ("tenants", "cause"),
    [
        ("", "line 2: Under `tenants:`"),
        ("- SECRET", "Under `tenants:`"),
        ("a: SECRET", "line 3: This tenant needs `keys"),
        ("a: {keys: [SECRET}", "not valid YAML at line 3"),
        ("a: {keys: *SECRET}", "not valid YAML at line 3"),
        ("a: {keys: }", "A key is empty"),
        ("a: {keys: [null]}", "needs 16 characters"),
        ("a: {keys: '${A_LONG_VARIABLE_NAME}'}", "not expanded"),
        ("a: {keys: !env SECRET}", "tags are not supported"),
        ("a: {keys: 'SECRET SECRET'}", "no header can carry"),
        ("a: {keys: 'SECRET,SECRET'}", "comma"),
        ("a: {keys: [[SECRET]]}", "One value"),
        ("a: {keys: SECRET}\n  b: {keys: SECRET}", "line 4: This key belongs to another"),
        ("a: {keys: the-key-of-the-flag}", "belongs to another"),
        ("a: {keys: SECRET}\n  a: {keys: []}", "line 4: This repeats"),
        ("a: {keys: SECRET, weight: 1, weight: 2}", "repeats"),
        ("SECRET: {keys: SECRET}", "also a key"),
        ("key-1: {keys: SECRET}", "--api-key has this name"),
        ('"a\\nb": {keys: SECRET}', "A name is"),
        ("a: {keys: [], SECRET: 1}", "fields are"),
        ("a: {keys: [], role: SECRET}", "role must be"),
        *((f"a: {{keys: [], weight: '{bad}'}}", "weight must be") for bad in ("0", "-1", "nan", "1,5", "1001", "")),
        *((f"a: {{keys: [], max-tokens-per-minute: '{bad}'}}", "whole number") for bad in ("0", "1.000", "1,000")),
    ],
)
def test_a_bad_key_file_is_refused_and_never_quoted(tmp_path, tenants, cause):
    (file := tmp_path / "keys.yaml").write_text(f"version: 1\ntenants:\n  {tenants.replace('SECRET', SECRET)}")
    with pytest.raises(ConfigError, match=cause) as refusal:
        read_tenants(["the-key-of-the-flag"], str(file))
    assert "secret-" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "must hold"), (SECRET, "must hold"), ("tenants: {a: {keys: []}}", "must hold"), ("version: 2", "must be 1")],
)
def test_a_key_file_needs_its_version(tmp_path, text, cause):
    (file := tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_tenants([], str(file))


async def test_a_watched_file_is_followed_through_links_gaps_and_mistakes(tmp_path, monkeypatch, caplog):
    def point_at(text):  # As Kubernetes updates a Secret.
        (tmp_path / text).write_text(text)
        (tmp_path / "next").symlink_to(text)
        (tmp_path / "next").replace(file)

    async def until(condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.01)

    monkeypatch.setattr(reloading, "POLL_SECONDS", 0.001)
    caplog.set_level(logging.INFO, reloading.log.name)
    file, used = tmp_path / "number", []
    point_at("1")
    watcher = asyncio.create_task(reloading.watch("it", [str(file)], 1, lambda: int(file.read_text()), used.append))
    point_at("2")
    await until(lambda: used == [2])
    point_at(SECRET)
    await until(lambda: "ValueError" in caplog.text)
    file.unlink()
    await until(lambda: "FileNotFoundError" in caplog.text)
    point_at("3")
    await until(lambda: used == [2, 3])
    watcher.cancel()
    assert caplog.text.count("Cannot reload it") == 2 and SECRET not in caplog.text


async def test_a_pipe_is_not_read_again(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    await asyncio.wait_for(reloading.watch("it", [str(tmp_path / "pipe")], 1, pytest.fail, pytest.fail), 20)
