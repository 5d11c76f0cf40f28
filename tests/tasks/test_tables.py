"""Tables as people save them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from paring.data.tables.labels import are_measurements, found_classes, numbers_of
from paring.data.tables.text_rows import read_rows
from paring.errors import ParingError

ROWS = [('"a quote opens', "1"), ('and closes"', "0"), ("NA", "1"), ("café, naïve; 007", "0"), ('"whole"', "1")]


def written(separator=",", rows=ROWS, **options):
    csv.writer(stream := io.StringIO(), delimiter=separator, **options).writerows([("text", "label"), *rows])
    return stream.getvalue()


GLUE = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
VARIANTS = {
    "train.csv": written(),
    "TRAIN.CSV": written(";").replace("text;label", "Text; LABEL"),
    "training.csv": "\ufeffFilm reviews, 2020\r\n\r\n" + written().replace("\r\n", "\r\n,\r\n\r\n"),
    "train_set.csv": written("\t"),
    "train.tsv": GLUE,
    "train-1.tsv": "Reviews\n" + GLUE.replace("\n", "\r\n") + "\t\n \n",
    "train-2.tsv": written("\t", quoting=csv.QUOTE_ALL),
    "train-3.tsv": GLUE.encode("utf-16"),
    "train.jsonl": "\n\n".join(json.dumps({"label": int(label), "text": text}) for text, label in ROWS),
}


def read(folder, name, content, text=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_rows(folder, text, "label")
    return [(*texts, label) for texts, label in zip(rows.texts, rows.labels, strict=True)]


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_to_save_the_rows_gives_them_back(tmp_path, name):
    assert read(tmp_path, name, VARIANTS[name]) == ROWS


def test_a_long_cell_is_read_and_csv_keeps_its_limit(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "train.csv").write_text(f"text,label\n{'a' * (limit + 1)},yes\n")
    assert read_rows(tmp_path, None, "label").texts == [("a" * (limit + 1),)]
    assert csv.field_size_limit() == limit < 2**20


def test_parquet_shards_are_read_in_order(tmp_path):
    for index, part in enumerate((ROWS[:2], ROWS[2:])):
        table = pyarrow.table(
            {"idx": range(len(part)), "text": [t for t, _ in part], "label": [int(y) for _, y in part]}
        )
        pyarrow.parquet.write_table(table, tmp_path / f"train-0000{index}-of-00002.parquet")
    assert [text for (text,) in read_rows(tmp_path, None, "label").texts] == [text for text, _ in ROWS]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",\t")
def test_a_quoted_line_break_stays_in_its_row_and_is_mentioned(tmp_path, separator, quoting):
    rows = [("two\nlines", "1"), ("one", "0")]
    assert read(tmp_path, "train.csv", written(separator, rows, quoting=quoting)) == rows
    assert "span several lines" in read_rows(tmp_path, None, "label").notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train.csv", "text,label\nwell, no,0\nyes,1\n", "The first has 3: 'well, no,0'"),
        ("train.csv", 'label,text\n0,"open\n1,yes\n', "quotation mark is unclosed"),
        ("train.tsv", "text\tlabel\nalone\nyes\t1\n", "The first has 1"),
        ("train.csv", "text,label\nyes,1\nno,\n", "row 2 under the header: 'no'"),
        ("train.csv", "text,label,label\nyes,1,0\n", "twice"),
        ("train.csv", "a,b,label\nyes,no,1\n", "say which columns"),
        ("train.csv", "text,label\n", "no row"),
        ("train.csv", "text,label\n,1\n ,0\n", "column text of .* is empty"),
        ("train.csv", "text,label\ncafé,1\n".encode("cp1252"), "not UTF-8"),
        ("train.jsonl", '{"text": "a", "label": 1}\n{"text": "b"', "cannot read"),
        ("train.parquet", "text,label\n", "train.parquet"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(tmp_path, name, content, cause):
    with pytest.raises(ParingError, match=cause):
        read(tmp_path, name, content)


def test_a_decimal_comma_counts_unless_it_may_mark_thousands():
    assert numbers_of(["1,5", "2", "1,250"], "y") == [1.5, 2, 1.25]
    with pytest.raises(ParingError, match="decimals or thousands"):
        numbers_of(["1,500", "2"], "y")


@pytest.mark.parametrize("odd", ["NaN", "n/a", "inf", "#DIV/0!", "about 1.5", "(2)", "3-"])
@pytest.mark.parametrize("numbers", [["0.5", "1.25", "2"], ["0", "1", "1"]])
def test_a_word_among_numbers_does_not_become_a_class(numbers, odd):
    with pytest.raises(ParingError, match="most labels are numbers, but not") as caught:
        are_measurements([*numbers, odd])
    assert odd in str(caught.value)


def test_typographic_signs_and_wide_letters_are_the_plain_ones():
    assert numbers_of(["\u22121.5", "\uff12"], "y") == [-1.5, 2]
    assert found_classes(["ok", "\uff2f\uff2b", "no"]) == ["no", "ok"]
