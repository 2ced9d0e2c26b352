import pytest

from shardline.errors import ConfigError
from shardline.system.files import read_json_object, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_from_any_editor(tmp_path, encoding, newline):
    (tmp_path / "file").write_bytes(f"é{newline}b".encode(encoding))
    assert read_text(tmp_path / "file") == "é\nb"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b'{"a": "\xe9"}', "not UTF-8"), (b'{\n"a": }', "line 2"), (b"[]", "JSON object")],
)
def test_an_unreadable_file_is_named_with_the_reason(tmp_path, content, message):
    path = tmp_path / "config.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ConfigError, match=message) as failure:
        read_json_object(path)
    assert str(path) in str(failure.value)
