"""No row, and no field of a row, is lost or changed in silence."""

import csv
import io
import json
import logging
import random
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from shardline.batch.inputs import Input
from shardline.batch.rows import CHAT, KNOWN_FIELDS, Outcome
from shardline.coordinator.front.http.openapi import document
from shardline.coordinator.front.openai.request import IGNORED, UNSUPPORTED
from shardline.errors import ConfigError
from tests.batch.test_inputs import HELLO, jsonl, read, write


def bodies(path):
    return [{name: value for name, value in body.items() if name != "model"} for *_, body in read(path)]


def survey(path):
    return Input(path, {"model": "m"}).survey()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.tsv", 'id\tprompt\n1\t"Hello\n2\tb\n3\tc\n4\tA pipe of 12"\n5\te\n'),
        ("in.tsv", 'prompt\n"Hello\nb\nc\nA pipe of 12"\ne\n'),
        ("in.tsv", 'prompt\tsize\n"Hello\t1\nb\t2\nc\t3\nd\t12"\ne\t5\n'),
        ("in.tsv", 'id\tprompt\tseed\n1\t"Hello\n2\tb\t7\n\n4\t12"\n5\te\n'),
        ("in.csv", 'id,prompt\n1,"Hello\n2,b\n3,c, d\n4,A pipe of 12"\n5,e\n'),
        ("in.csv", 'id;prompt\n1;"Hello\n2;b\n3;c\n4;A pipe of 12"\n5;e\n'),
    ],
)
def test_rows_between_stray_quotation_marks_are_refused_by_line(tmp_path, name, text):
    with pytest.raises(ConfigError, match=r"line 2: A quotation mark joins lines 2 to 5 .* If the mark is text"):
        survey(write(tmp_path / name, text))


def test_both_fixes_for_stray_quotation_marks_work(tmp_path):
    text = 'id\tprompt\n1\t"""Hello"\n2\t12"\n'
    assert bodies(write(tmp_path / "in.tsv", text)) == [{"prompt": '"Hello'}, {"prompt": '12"'}]
    text = '"id"\t"prompt"\n1\t"Hello\n2\t12"\n'
    assert bodies(write(tmp_path / "in.tsv", text)) == [{"prompt": "Hello\n2\t12"}]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("names", [["id", "prompt"], ["prompt", "id"], ["id", "prompt", "notes"]], ids="-".join)
def test_ordinary_prompts_of_several_lines_are_not_taken_for_rows(tmp_path, delimiter, names):
    prompts = [
        "Dear Bob,\nThanks, Al",
        "MaskQuery:\nWhat is 1,000 + 2?",
        "What is $1,000 in euros?\nAnswer:",
        "Explain:\nprint(a,b)",
        "Fix this:\nfunc f() {\n\tx := g(a,b);\n\treturn x;\n}",
        "Sum this table:\nname,price\napples,1.5\npears,2.5",
        json.dumps({"a": [1, 2], "b": "c"}, indent=2),
    ]
    writer = csv.DictWriter(text := io.StringIO(), names, delimiter=delimiter)
    writer.writeheader()
    writer.writerows({"id": n, "prompt": prompt} for n, prompt in enumerate(prompts))
    path = write(tmp_path / ("in.tsv" if delimiter == "\t" else "in.csv"), text.getvalue())
    assert [body["prompt"] for body in bodies(path)] == prompts


@pytest.mark.parametrize("quoting", ["none", "minimal", "all"])
def test_each_row_of_a_table_is_read_or_named(tmp_path, quoting):
    """A file is refused by line, or else has a result for each row. One that a CSV library wrote reads exactly."""
    draw, whole = random.Random(quoting), 0
    for _ in range(400):
        delimiter = draw.choice(",;\t")
        names = ["prompt", *draw.sample(["id", "notes", "seed"], draw.randint(delimiter != "\t", 3))]
        draw.shuffle(names)
        pieces = ['"', '"', "'", "a", "b c", "12", "é", "\\", *([] if quoting == "none" else ["\n", delimiter, " "])]
        prompts = [
            draw.choice(["", '"']) + "".join(draw.choices(pieces, k=draw.randint(0, 3))) + draw.choice(["x", 'x"'])
            for _ in range(draw.randint(1, 6))
        ]
        rows = [
            names,
            *([prompt if name == "prompt" else str(n) for name in names] for n, prompt in enumerate(prompts)),
        ]
        text = io.StringIO()
        if quoting == "none":
            text.writelines(delimiter.join(row) + "\n" for row in rows)
        else:
            csv.writer(text, delimiter=delimiter, quoting=getattr(csv, f"QUOTE_{quoting.upper()}")).writerows(rows)
        path = write(tmp_path / ("in.tsv" if delimiter == "\t" else "in.csv"), text.getvalue())
        try:
            count = survey(path).rows
        except ConfigError as error:
            assert quoting != "all" and ", line " in str(error), text.getvalue()
            continue
        whole += 1
        assert count == len(prompts), text.getvalue()
        if quoting != "none":
            assert [body["prompt"] for body in bodies(path)] == prompts
    assert whole > 100


def test_joined_files_with_their_columns_in_another_order_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="line 3: This header differs from the one in line 1"):
        survey(write(tmp_path / "in.csv", "id,prompt\na,Hi\nprompt,id\nHello,b\n"))


def test_lines_that_are_not_rows_are_named_in_the_log(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardline"), "propagate", True)
    with caplog.at_level(logging.INFO, "shardline"):
        survey(write(tmp_path / "in.csv", 'Title\nprompt\n"a\nb"\n'))
    assert "Skipping 1 line(s) above the header" in caplog.text and "lines 3 to 4" in caplog.text


def test_a_name_may_hold_another_delimiter(tmp_path):
    assert bodies(write(tmp_path / "in.csv", "prompt;Notes, other\nHi, you;x\n")) == [{"prompt": "Hi, you"}]


def test_a_second_prompt_on_a_line_is_not_dropped(tmp_path):
    assert read(write(tmp_path / "in.jsonl", '{"prompt": "a", "prompt": "b"}')) == [(None, "invalid_json", 1)]


def test_parquet_rows_do_not_gain_each_others_keys(tmp_path):
    def tool(name, **properties):
        return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}

    rows = [
        {
            "messages": [{"role": "user", "content": "Hi", "name": "al"}],
            "tools": [tool("weather", city={"type": "string", "default": None, "enum": ["Oslo", None]})],
            "response_format": {"type": "json_object"},
            "logit_bias": {"5": 1},
        },
        {
            "messages": HELLO,
            "tools": [tool("add", a={"type": "integer"}, b={"const": None})],
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
            "logit_bias": {"6": -1},
        },
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    assert bodies(tmp_path / "in.parquet") == rows
    pyarrow.parquet.write_table(pyarrow.table({"body": rows}), tmp_path / "in.parquet")
    assert bodies(tmp_path / "in.parquet") == rows


def test_parquet_may_hold_json_text_and_decimals(tmp_path):
    columns = {"prompt": ["Hi"], "response_format": ['{"type": "json_object"}'], "top_p": [Decimal("0.5")]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    assert bodies(tmp_path / "in.parquet") == [
        {"prompt": "Hi", "response_format": {"type": "json_object"}, "top_p": 0.5}
    ]


def test_every_field_that_the_api_honours_or_refuses_is_sent(tmp_path):
    schemas = document(["m"])["components"]["schemas"]
    of_the_api = {*UNSUPPORTED, *schemas["ChatRequest"]["properties"], *schemas["CompletionRequest"]["properties"]}
    assert of_the_api - KNOWN_FIELDS - IGNORED == {"model", "priority", "stream", "stream_options"}
    row = {"prompt": "Hi", "bad_words": ["no"], "allowed_token_ids": [1], "include_reasoning": False}
    assert bodies(write(tmp_path / "in.jsonl", jsonl(row))) == [row]


def test_fields_beside_a_body_count_unless_it_sets_them(tmp_path):
    row = {"url": CHAT, "body": {"messages": HELLO, "seed": 1}, "seed": 2, "max_tokens": 3}
    assert bodies(write(tmp_path / "in.jsonl", jsonl(row))) == [{"messages": HELLO, "seed": 1, "max_tokens": 3}]


def test_values_that_were_exported_as_text(tmp_path):
    texts = {"max_tokens": "5", "top_p": " 0,5", "echo": "FALSE", "seed": "", "stop": "[1]", "guided_regex": "1"}
    meant = {"prompt": "7", "max_tokens": 5, "top_p": 0.5, "echo": False, "stop": "[1]", "guided_regex": "1"}
    text = jsonl({"prompt": "7", **texts}, {"body": {"prompt": "7", **texts}})
    assert bodies(write(tmp_path / "in.jsonl", text)) == [meant, meant]
    [row] = Input(write(tmp_path / "in.jsonl", jsonl({"prompt": "7", "max_tokens": "1.000"})), {"model": "m"}).rows()
    assert isinstance(row.work, Outcome) and "thousands" in row.work.message


@pytest.mark.parametrize("text", ["1200", "1 200", "1\u00a0200", "1\u202f200", "1'200", "\uff11\uff12\uff10\uff10"])
def test_numbers_as_other_locales_write_them(tmp_path, text):
    assert bodies(write(tmp_path / "in.csv", f"prompt;max_tokens\nHi;{text}\n")) == [
        {"prompt": "Hi", "max_tokens": 1200}
    ]


def test_a_code_fence_is_not_sent_as_a_prompt(tmp_path):
    row, fence = Input(write(tmp_path / "in.csv", "```csv\nprompt\nHi\n```\n"), {"model": "m"}).rows()
    assert json.loads(row.work.body)["prompt"] == "Hi" and "code fence" in fence.work.message
