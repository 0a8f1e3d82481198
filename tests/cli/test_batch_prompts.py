"""Files of prompts, as people and programs write them."""

import csv
import io
import json
import random

import pytest

from ds4mlx import InputError
from ds4mlx.cli.batch_prompts import Template, read_items

MESSAGES = [{"role": "user", "content": "Hi"}]


def read(text, name="prompts", template=None):
    return read_items(text, name, Template(template))


def prompts(*arguments, **keywords):
    return [item.error or item.prompt for item in read(*arguments, **keywords)]


@pytest.mark.parametrize("name", ["prompts.txt", "Standard input"])
def test_plain_lines_are_told_from_json_lines(name):
    lines = ["Why, though?", '"To be or not to be"', "[1] is a footnote", "42", "a\u2028b"]
    assert prompts("\n\n".join(lines), name) == lines
    assert prompts('"one"\n{"prompt": "two"}\n' + json.dumps(MESSAGES), name) == ["one", "two", MESSAGES]
    assert [bool(item.error) for item in read('{"prompt": "a"}\n{"prompt": "cut\n{"prompt": b}', name)] == [0, 1, 1]
    assert "not JSON" in str(read("{'prompt': 'as Python prints it'}", name)[0].error)


@pytest.mark.parametrize("seed", range(20))
def test_any_table_that_a_program_writes_is_read_back(seed):
    rng = random.Random(seed)
    rows = [
        ["x" + "".join(rng.choices('ab ,;\t|"\n{}é', k=rng.randrange(9))) + "y" for _ in range(3)] for _ in range(5)
    ]
    file = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator="\n")
    writer.writerows([["id", "Prompt", "answer"], *rows])
    items = read(file.getvalue(), rng.choice(["a.csv", "a.TSV", "Standard input"]))
    assert [[item.columns["id"], item.prompt, item.columns["answer"]] for item in items] == rows


def test_a_spreadsheets_title_blank_rows_and_numbers():
    text = 'Survey 3;;\n\nPrompt ;Max tokens;think;top-p;\n"two\nlines";5.0;low;0,5;\n;;;\nshort\n'
    first, second = read(text, "a.csv")
    assert (first.line, first.prompt, first.options) == (4, "two\nlines", {"max_tokens": 5, "think": 50, "top_p": 0.5})
    assert (second.line, second.prompt, second.options, second.columns) == (7, "short", {}, {})


def test_a_point_between_thousands_is_not_read_as_a_decimal_point():
    (item,) = read("prompt;max_tokens\na;2.000", "a.csv")
    assert "'2.000'" in str(item.error)


def test_a_table_of_one_column_may_have_bare_commas():
    assert prompts('prompt\nWell, why?\n"Say ""a"", then b"\n', "a.csv") == ["Well, why?", 'Say "a", then b']


@pytest.mark.parametrize(
    ("row", "complaint"),
    [("a,b,1", "3 cells"), (",1", "prompt is empty"), ("a,warm", "temperature must be a number")],
)
def test_a_faulty_row_is_named_and_costs_no_other(row, complaint):
    bad, good = read(f"prompt,temperature\n{row}\nfine,1\n", "a.csv")
    assert complaint in str(bad.error) and good.prompt == "fine"


@pytest.mark.parametrize(
    ("text", "name", "template", "complaint"),
    [
        (" \n", "a.txt", None, "holds no prompts"),
        ("prompt\n", "a.csv", None, "no prompts below"),
        ("question,answer\na,b", "a.csv", None, "no header with prompt.*question,answer"),
        ("one\ntwo", "a.txt", "Say {text}", "no header with text.*plain line as {prompt}"),
        ("prompt,Prompt\na,b", "a.csv", None, "two columns called prompt"),
        ('prompt,id\na,1\n"open,2\nb,3', "a.csv", None, "quotation mark.*line 3"),
        ('[\n"a",\n"b"\n]', "a.json", None, "one JSON document"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(text, name, template, complaint):
    with pytest.raises(InputError, match=complaint):
        read(text, name, template)


def test_a_template_takes_columns_and_leaves_other_braces_alone():
    template = 'Is {Review text} by {seed} good? Answer as {"good": true}, not {{stars}}.'
    expected = 'Is {seed} by 7 good? Answer as {"good": true}, not {stars}.'
    for text, name in ("review_text,seed\n{seed},7", "a.csv"), ('{"review text": "{seed}", "seed": 7}', "a.jsonl"):
        (item,) = read(text, name, template)
        assert (item.prompt, item.options, len(item.columns)) == (expected, {}, 2)
    assert prompts("chat", template="Translate {prompt}.") == ["Translate chat."]
    assert prompts("chat", template="Translate that.") == ["chat\n\nTranslate that."]
    assert "needs a value for 'text'" in str(read('{"id": 1}', template="{text}")[0].error)


@pytest.mark.parametrize(("column", "meant"), [("temprature", "temperature"), ("response_format", "schema")])
def test_a_misspelt_option_is_not_taken_for_data(column, meant):
    (item,) = read(json.dumps({"prompt": "a", column: 1}))
    assert f"Write {meant}" in str(item.error)
    assert not read('{"prompt": "a", "file": 1, "model": 2, "topic": 3}')[0].error


def request(**body):
    body = {"model": "any", "messages": MESSAGES} | body
    return json.dumps({"custom_id": "r1", "method": "POST", "url": "/v1/chat/completions", "body": body})


def test_openais_batch_format():
    line = request(max_completion_tokens=9, logprobs=True, top_logprobs=2, response_format={"type": "json_object"}, n=1)
    (item,) = read(line)
    assert (item.prompt, item.columns) == (MESSAGES, {"custom_id": "r1"})
    assert item.options == {"max_tokens": 9, "logprobs": 2, "schema": {"type": "object"}}
    for line in request(n=2), request().replace("chat/completions", "embeddings"):
        (item,) = read(line)
        assert item.error and item.columns == {"custom_id": "r1"}
