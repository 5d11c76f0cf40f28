"""Labels, tags and chats, in each form that tools write them."""

import json
import types

import pytest

from paring.errors import ParingError
from paring.tasks.causal_lm.text_windows import read_texts
from paring.tasks.multilabel.source import _are_flags, _names_in
from paring.tasks.token_classification.source import _conll


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("a, b c; d", ["a", "b c", "d"]),
        ("[a, b c]", ["a", "b c"]),
        ("[ 8 20]", ["8", "20"]),
        ("[0. 1. 0.]", ["0", "1", "0"]),
        ("['a' 'b']", ["a", "b"]),
        ("('a',)", ["a"]),
        ("{'b', 'a'}", ["a", "b"]),
        ("['Food, drink', \"Kid's\"]", ["Food, drink", "Kid's"]),
        ('["caf\\u00e9"]', ["café"]),
        ('{"choices": ["a", "b"]}', ["a", "b"]),
        ({"choices": ["a"]}, ["a"]),
        ([0.0, 1.0, True], ["0", "1", "1"]),
        ("[]", []),
    ],
)
def test_a_list_of_labels_is_read_however_it_is_written(cell, names):
    assert _names_in(cell) == names


def test_rows_of_0_and_1_are_a_flag_for_each_class_and_other_objects_are_refused():
    assert _are_flags([_names_in([0.0, 1.0]), _names_in("[ True False]")])
    assert not _are_flags([["0", "1"], ["1"]]) and not _are_flags([["0", "2"], ["1", "0"]])
    with pytest.raises(ParingError, match="must list each row's labels"):
        _names_in('{"a": 0.3}')


@pytest.mark.parametrize(
    "text",
    [
        "# id 309f domain=en\nEU _ _ B-ORG\n#fun _ _ O\n",
        "# id 309f\tdomain=en\nEU\tB-ORG\n#fun\tO\n",
        "# sent_id=1\nEU B-ORG\n#fun O\n",
        "# text = EU #fun\n1\tEU\tB-ORG\t-\t-\n2\t#fun\tO\t-\t-\n",
        "EU NNP B-NP B-ORG 0.9\n#fun NN I-NP O 0.8\n",
    ],
)
def test_comments_and_other_columns_are_neither_words_nor_tags(tmp_path, text):
    (path := tmp_path / "train.conll").write_text(text)
    assert list(_conll(path)) == [(["EU", "#fun"], ["B-ORG", "O"])]


def test_a_hashtag_is_a_word_and_a_file_without_tags_is_refused(tmp_path):
    (path := tmp_path / "train.conll").write_text("#fun O\nEU B-ORG\n\n# O\nid O\n")
    assert [words for words, _ in _conll(path)] == [["#fun", "EU"], ["#", "id"]]
    path.write_text("1\tEU\tPROPN\t_\n2\tsays\tVERB\tSpaceAfter=No\n")
    with pytest.raises(ParingError, match="which are no tags"):
        list(_conll(path))


TURNS = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]}),
        ("a.jsonl", {"prompt": "hi", "completion": "yo"}),
        ("a.jsonl", {"prompt": TURNS[:1], "completion": TURNS[1:]}),
        ("a.csv", "Prompt;Completion\nhi;yo\n"),
    ],
)
def test_every_form_of_a_chat_gives_the_same_messages(tmp_path, name, content):
    (path := tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    tokenizer = types.SimpleNamespace(chat_template="any", apply_chat_template=lambda turns, **_: json.dumps(turns))
    assert [json.loads(chat) for chat in read_texts(path, tokenizer)] == [TURNS]
