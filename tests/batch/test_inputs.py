import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from shardline.batch.inputs import Input
from shardline.batch.rows import CHAT, COMPLETIONS, Outcome
from shardline.errors import ConfigError

HELLO = [{"role": "user", "content": "Hello"}]
CLEAN_CSV = 'custom_id,prompt,temperature\na,"Café, s\'il\nvous plaît; ""oui""",0.5\nb,007,\n'
CSV_ROWS = [
    ("a", COMPLETIONS, {"model": "m", "prompt": 'Café, s\'il\nvous plaît; "oui"', "temperature": 0.5}),
    ("b", COMPLETIONS, {"model": "m", "prompt": "007"}),
]


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def read(path, **defaults):
    """Each row as (id, url, body), or as (id, code, line) if it is bad."""
    return [
        (row.custom_id, row.work.code, row.line)
        if isinstance(row.work, Outcome)
        else (row.custom_id, row.work.url, json.loads(row.work.body))
        for row in Input(path, {"model": "m", **defaults}).rows()
    ]


def jsonl(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)


def test_openai_rows_and_plain_rows(tmp_path):
    body = {"model": "other", "messages": HELLO, "max_tokens": 3, "top_p": None}
    text = jsonl(
        {"custom_id": "a", "method": "POST", "url": CHAT, "body": body | {"stream": True, "stream_options": {}}},
        {"id": 7, "prompt": "Hi", "seed": 1, "priority": "high", "model": "who wrote it"},
        {"Messages": HELLO},
    )
    assert read(write(tmp_path / "in.jsonl", text), max_tokens=9) == [
        ("a", CHAT, {"model": "other", "messages": HELLO, "max_tokens": 3}),
        ("7", COMPLETIONS, {"model": "m", "prompt": "Hi", "seed": 1, "max_tokens": 9}),
        ("row-3", CHAT, {"model": "m", "messages": HELLO, "max_tokens": 9}),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_read_like_a_clean_file(tmp_path, encoding, newline):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    assert read(write(tmp_path / "in.csv", mark + CLEAN_CSV.replace("\n", newline), encoding)) == CSV_ROWS
    lines = jsonl({"id": "a", "prompt": "é\u2028😀"}, "", "  ", "{").replace("\n", newline)
    assert read(write(tmp_path / "in.jsonl", mark + lines, encoding)) == [
        ("a", COMPLETIONS, {"model": "m", "prompt": "é\u2028😀"}),
        (None, "invalid_json", 4),
    ]


@pytest.mark.parametrize(
    "text",
    [
        'Custom ID; PROMPT ;Temperature\na;"Café, s\'il\nvous plaît; ""oui""";0,5\nb;007;\n',
        'custom_id\tprompt\ttemperature\na\t"Café, s\'il\nvous plaît; ""oui"""\t0.5\nb\t007',
        f"sep=,\nPrompts for Monday,,\n\n{CLEAN_CSV}\n,,\n",
        'custom_id, prompt, temperature\na, "Café, s\'il\nvous plaît; ""oui""", 0.5\nb, 007, \n',
        f"Prompt\n\n{CLEAN_CSV}",
        f"Exported,Monday,noon\nMessages,,\n{CLEAN_CSV}",
        CLEAN_CSV.replace("b,", "\ufeffcustom_id,prompt,temperature\nb,"),
    ],
    ids=["semicolons", "tabs", "title-and-blanks", "padded", "title-like-a-column", "titles-like-a-header", "joined"],
)
def test_spreadsheets_read_like_a_clean_file(tmp_path, text):
    assert read(write(tmp_path / "IN.CSV", text)) == CSV_ROWS


def test_a_single_column_keeps_its_commas_and_long_text(tmp_path):
    prompts = ["One, two; three", "Explain method, url, body", "prompt", "    indented", "x" * 200_000]
    assert [body["prompt"] for *_, body in read(write(tmp_path / "in.csv", "\n".join(["prompt", *prompts])))] == prompts


def test_cells_become_the_types_that_the_server_takes(tmp_path):
    messages = json.dumps(HELLO).replace('"', '""')
    text = f'messages,max_tokens,ignore_eos,stop,stop_token_ids,guided_regex\n"{messages}",12,TRUE,1,"[1,2]",[12]\n'
    body = {"model": "m", "messages": HELLO, "max_tokens": 12, "ignore_eos": True, "stop": "1", "guided_regex": "[12]"}
    assert read(write(tmp_path / "in.csv", text)) == [("row-1", CHAT, body | {"stop_token_ids": [1, 2]})]


def test_bad_json_rows_give_their_lines_and_the_rest_go_on(tmp_path):
    text = jsonl(
        {"id": "a", "prompt": "1"},
        '{"id": "b", "prompt": "cut sh',
        "",
        "[1]",
        {"id": "c"},
        {"id": "d", "url": "/v1/moderations", "body": {}},
        {"id": "e", "prompt": "1", "messages": HELLO},
        {"id": "a", "prompt": "2"},
        {"id": ["f"], "prompt": "1"},
        {"id": "g", "method": "GET", "url": CHAT, "body": {}},
        "[" * 100_000,
        '{"id": "\\ud800", "prompt": "3"}',
        {"id": "h", "prompt": "x" * 2**24},
    )
    assert read(write(tmp_path / "in.jsonl", text.encode() + b'{"prompt": "caf\xe9"}'))[1:] == [
        (None, "invalid_json", 2),
        (None, "invalid_json", 4),
        ("c", "invalid_row", 5),
        ("d", "invalid_url", 6),
        ("e", "invalid_row", 7),
        ("a", "duplicate_custom_id", 8),
        (None, "invalid_row", 9),
        ("g", "invalid_row", 10),
        (None, "invalid_json", 11),
        ("\ud800", COMPLETIONS, {"model": "m", "prompt": "3"}),
        ("h", "invalid_row", 13),
        (None, "invalid_json", 14),
    ]


def test_bad_csv_rows_give_the_lines_on_which_they_start(tmp_path):
    text = 'Title\nid,max_tokens,prompt\na,1,"two\nlines"\n\nb,1,Hello, world\nc,1,"x" y\nd,1.000,"x\ny"\ne,1,\nf,1,z\n'
    assert read(write(tmp_path / "in.csv", text))[1:] == [
        ("b", "invalid_row", 6),
        (None, "invalid_row", 7),
        ("d", "invalid_row", 8),
        ("e", "invalid_row", 10),
        ("f", COMPLETIONS, {"model": "m", "prompt": "z", "max_tokens": 1}),
    ]


def test_parquet_with_gaps_maps_and_columns_of_its_own(tmp_path):
    columns = {
        "ID": [1.0, 2.0, float("nan")],
        "Prompt": ["Hi", None, None],
        "messages": [None, HELLO, None],
        "temperature": [float("nan"), 0.5, None],
        "logit_bias": pyarrow.array([[("5", 1)], None, None], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "image": [b"\xff"] * 3,
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet", row_group_size=2)
    assert read(tmp_path / "in.parquet") == [
        ("1", COMPLETIONS, {"model": "m", "prompt": "Hi", "logit_bias": {"5": 1}}),
        ("2", CHAT, {"model": "m", "messages": HELLO, "temperature": 0.5}),
        ("row-3", "invalid_row", 3),
    ]


def test_a_folder_is_read_in_order_with_ids_unique_across_its_files(tmp_path):
    write(tmp_path / "b" / "more.csv", "id,prompt\nx,2\ny,3\n")
    write(tmp_path / "a.jsonl", jsonl("", {"id": "x", "prompt": "1"}))
    for skipped in ("notes.txt", ".hidden.jsonl", "_SUCCESS", "~$a.csv", "empty.csv"):
        write(tmp_path / skipped, "" if skipped == "empty.csv" else "junk")
    rows = list(Input(tmp_path, {"model": "m"}).rows())
    assert [(row.number, row.file, row.line) for row in rows] == [
        (1, "a.jsonl", 2),
        (2, "b/more.csv", 2),
        (3, "b/more.csv", 3),
    ]
    assert rows[1].work.message == "The id is already that of a.jsonl, line 2."


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.jsonl", "\n\n", "has no rows"),
        ("in.jsonl", '{"text": "Hi"}', "No row of .* line 1: The row needs 'prompt'"),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n]', "one JSON document"),
        ("in.txt", "Hi", "must end in one of .jsonl"),
        ("in.csv", "question\nHi\n", "no column named prompt"),
        ("in.csv", "text,kind\nHi,prompt\nHello,reply\n", "Line 2 has such a name, but line 1 looks like the header"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns named prompt"),
        ("in.csv", 'id,prompt\na,b\nc,"open\nd,e\n', "line 3: a quotation mark is never closed"),
        ("in.csv", "prompt\ncafé\n".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("in.csv", "prompt\nHi\n".encode("utf-16") + b"\n", "starts as UTF-16"),
        ("in.parquet", "PAR1", "not a whole Parquet file"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        Input(write(tmp_path / name, content), {"model": "m"}).survey()


def test_paths_that_hold_no_input_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    for name, message in (("nothing", "does not exist"), ("pipe", "is a pipe"), ("empty", "has no file")):
        with pytest.raises(ConfigError, match=message):
            Input(tmp_path / name, {})


def test_the_digest_follows_the_contents_and_a_change_during_the_run_is_noticed(tmp_path):
    first, moved = (write(tmp_path / name, jsonl({"prompt": "a"})) for name in ("in.jsonl", "moved.jsonl"))
    source = Input(first, {"model": "m"})
    digest = source.survey().digest
    source.check_unchanged("in.jsonl")
    assert Input(moved, {"model": "m"}).survey().digest == digest
    write(first, jsonl({"prompt": "ab"}))
    assert Input(first, {"model": "m"}).survey().digest != digest
    with pytest.raises(ConfigError, match="changed while the job ran"):
        source.check_unchanged("in.jsonl")


def test_a_file_that_is_emptied_during_the_run_does_not_shift_the_later_rows(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.jsonl", jsonl({"prompt": name}))
    rows = Input(tmp_path, {"model": "m"}).rows()
    next(rows)
    write(tmp_path / "b.jsonl", "")
    with pytest.raises(ConfigError, match=r"b\.jsonl changed while the job ran"):
        next(rows)


def test_an_unquoted_comma_does_not_cut_a_prompt_short_when_the_last_cell_is_empty(tmp_path):
    assert read(write(tmp_path / "in.csv", "id,prompt,notes\na,Hello, world,\nb,Hello,short,\n")) == [
        ("a", "invalid_row", 2),
        ("b", COMPLETIONS, {"model": "m", "prompt": "Hello"}),
    ]


def test_the_url_decides_between_a_body_and_a_prompt(tmp_path):
    text = jsonl(
        {"id": "a", "url": CHAT, "body": {"messages": HELLO}, "prompt": "version 2"},
        {"id": "b", "url": "/news/1", "body": "An article.", "prompt": "Hi"},
    )
    assert read(write(tmp_path / "in.jsonl", text)) == [
        ("a", CHAT, {"model": "m", "messages": HELLO}),
        ("b", COMPLETIONS, {"model": "m", "prompt": "Hi"}),
    ]


def test_a_binary_id_is_not_turned_into_its_repr(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"id": [b"a"], "prompt": ["Hi"]}), tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet") == [(None, "invalid_row", 1)]


def test_rows_to_embed_or_rerank(tmp_path):
    text = "Export\nID,Input,dimensions,truncate_prompt_tokens\na,007,64,-1\n"
    body = {"model": "m", "input": "007", "dimensions": 64, "truncate_prompt_tokens": -1}
    assert read(write(tmp_path / "in.csv", text), max_tokens=5) == [("a", "/v1/embeddings", body)]
    text = 'query,documents,instruction\n1,"[""a"", ""b""]",2\n1,[draft] 12,\n'
    assert [row[1:] for row in read(write(tmp_path / "in.csv", text))] == [
        ("/v1/rerank", {"model": "m", "query": "1", "documents": ["a", "b"], "instruction": "2"}),
        ("/v1/rerank", {"model": "m", "query": "1", "documents": "[draft] 12"}),
    ]
    pyarrow.parquet.write_table(pyarrow.table({"input": [[5, 6]], "seed": [1]}), tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet") == [("row-1", "/v1/embeddings", {"model": "m", "input": [5, 6]})]


def test_a_table_of_prompts_ignores_the_columns_of_pooling(tmp_path):
    text = "Input\nprompt,input,input,query,dimensions\nHi,a,b,c,3\n"
    assert read(write(tmp_path / "in.csv", text)) == [("row-1", COMPLETIONS, {"model": "m", "prompt": "Hi"})]


@pytest.mark.parametrize("text", ["input\narm\nbody\nleg\n", "id,input\n1,arm\n2,body\n3,leg\n"])
def test_a_word_to_embed_is_not_a_header(tmp_path, text):
    assert [body["input"] for _, _, body in read(write(tmp_path / "in.csv", text))] == ["arm", "body", "leg"]


def test_rows_to_embed_or_rerank_are_checked_like_prompts(tmp_path):
    with pytest.raises(ConfigError, match="line 3: This header differs"):
        Input(write(tmp_path / "in.csv", "id,input\na,cat\ninput,id\ndog,b\n"), {"model": "m"}).survey()
    assert read(write(tmp_path / "in.csv", "id,input,note\na,Well, hello,\n")) == [("a", "invalid_row", 2)]
    assert read(write(tmp_path / "in.jsonl", '{"input": "a", "input": "b"}\n')) == [(None, "invalid_json", 1)]
    assert read(write(tmp_path / "in.csv", "Query\nquery,documents\na,b\n")) == [
        ("row-1", "/v1/rerank", {"model": "m", "query": "a", "documents": "b"})
    ]


@pytest.mark.parametrize("cell", ["['a', 'b']", "['a' 'b']", '[""a"", ""b"",]', "[\u201ca\u201d, \u201cb\u201d]"])
def test_a_list_of_documents_that_is_not_json_is_not_one_document(tmp_path, cell):
    """pandas writes lists and arrays in the first two ways."""
    assert read(write(tmp_path / "in.csv", f'query,documents\nq,"{cell}"\n')) == [("row-1", "invalid_json", 2)]
