import csv
import io
import json
import random

import pandas
import pytest

from composer_finetune._finding import find_labelled
from composer_finetune._splitting import prepare
from composer_finetune._tables import as_csv, read_table
from composer_finetune._task import Task, infer_task

ROWS = [["text", "label"], ['Où est le café, "Léa"?', "NA"], ["two\nlines; and a sign", "None"], ["007", "1"]]


def delimited(rows, separator=",", newline="\n"):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
    return file.getvalue().replace("\n", newline)


SAVED = {
    "clean.csv": delimited(ROWS).encode(),
    "mark.csv": delimited(ROWS, newline="\r\n").encode("utf-8-sig"),
    "windows.csv": delimited(ROWS, ";", "\r\n").encode("cp1252"),
    "declared.CSV": ("sep=;\r\n" + delimited(ROWS, ";", "\r\n")).encode(),
    "unicode.tsv": delimited(ROWS, "\t", "\r\n").encode("utf-16"),
    "old-mac.csv": delimited(ROWS, newline="\r").encode(),
    "spare-cells.csv": delimited([*([f" {cell} " for cell in row] + [""] for row in ROWS), [""] * 3]).encode(),
    "rows.jsonl": "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS[1:]).encode(),
}


@pytest.mark.parametrize("name", [*SAVED, "sheet.xlsx", "columns.parquet"])
def test_every_way_to_save_a_table_reads_alike(tmp_path, name):
    frame, path = pandas.DataFrame(ROWS[1:], columns=ROWS[0]), tmp_path / name
    if name in SAVED:
        path.write_bytes(SAVED[name])
    else:
        frame.to_excel(path, index=False) if name.endswith("xlsx") else frame.to_parquet(path)
    assert read_table(path) == frame.to_dict("list")


def test_a_decimal_comma_and_an_unquoted_quote_are_understood(tmp_path):
    (tmp_path / "a.csv").write_text("text;price\nx;3,5\n")
    (tmp_path / "b.tsv").write_text('text\tlabel\n"Yes, she said\t1\nno\t0\n')
    assert read_table(tmp_path / "a.csv")["price"] == ["3.5"]
    assert read_table(tmp_path / "b.tsv")["text"] == ['"Yes, she said', "no"]


@pytest.mark.parametrize(
    ("name", "contents", "told"),
    [
        ("a.csv", "", "cannot be read"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\none, two,a\n", "more fields"),
        ("a.csv", "Report,\n,\ntext,label\none,a\n", "Remove any title"),
        ("a.xlsx", "text,label\n", "cannot be read"),
    ],
)
def test_a_broken_table_is_named(tmp_path, name, contents, told):
    (tmp_path / name).write_text(contents)
    with pytest.raises(ValueError, match=f"{name}.*{told}"):
        read_table(tmp_path / name)


def test_written_text_is_never_a_formula():
    rows = [{"input": text, "prediction": -1.5} for text in ("=1+1", "+x", "-x", "@x", " =x", "plain")]
    cells = list(csv.reader(io.StringIO(as_csv(rows))))[1:]
    assert cells == [[text, "-1.5"] for text in ("'=1+1", "'+x", "'-x", "'@x", "' =x", "plain")]


def table_of(tmp_path, name="data.csv", **kinds):
    cells = {"text": "some words {}", "class": "c{1}", "number": "{}", "bit": "{1}"}
    rows = [[cells[kind].format(row, row % 2) for kind in kinds.values()] for row in range(12)]
    (tmp_path / name).write_text(delimited([list(kinds), *rows]))
    return tmp_path / name


@pytest.mark.parametrize(
    ("columns", "input", "label"),
    [
        ({"kind": "class", "what": "text"}, ["what"], ["kind"]),
        ({"id": "number", "review": "text", "stars": "bit"}, ["review"], ["stars"]),
        (
            {"sentence1": "text", "sentence2": "text", "label": "bit", "idx": "number"},
            ["sentence1", "sentence2"],
            ["label"],
        ),
        ({"comment": "text", "rude": "bit", "spam": "bit"}, ["comment"], ["rude", "spam"]),
        ({"text": "text", "language": "class", "Category": "class"}, ["text"], ["Category"]),
    ],
)
def test_columns_are_inferred(tmp_path, columns, input, label):
    found = find_labelled(table_of(tmp_path, **columns), False, (), ())
    assert (found.input, found.label) == (input, label)


@pytest.mark.parametrize(
    "columns", [{"title": "text", "body": "text", "y": "bit"}, {"t": "text", "a": "class", "b": "class"}]
)
def test_doubtful_columns_are_listed_with_the_options(tmp_path, columns):
    with pytest.raises(ValueError, match=f"{', '.join(map(repr, columns))}.*--input and --label"):
        find_labelled(table_of(tmp_path, **columns), False, (), ())


def test_a_test_table_without_labels_and_rows_without_them_are_named(tmp_path):
    train = table_of(tmp_path, "train.csv", text="text", label="class")
    train.write_text(train.read_text() + "no label here,\n")
    table_of(tmp_path, "test.csv", text="text"), table_of(tmp_path, "sample_submission.csv", label="class")
    found = find_labelled(tmp_path, False, (), ())
    assert list(found.splits) == ["train"] and len(found.splits["train"]) == 12
    assert found.notes() == ["1 without a label: train.csv row 14", "1 test table without labels: test.csv"]


def test_a_table_labels_images_by_their_stems_in_the_folder_of_its_split(tmp_path, write_photos):
    photos = write_photos(tmp_path, 2, "train_images/{number}.jpg")
    write_photos(tmp_path, 1, "test_images/{number}.jpg")
    (tmp_path / "train.csv").write_text(
        delimited([["id", "breed"], *([p.stem, c] for p, c in photos.items()), [99, "red"]])
    )
    broken = tmp_path / "train_images/5.jpg"
    broken.write_bytes(broken.read_bytes()[:-60])
    found = find_labelled(tmp_path, True, (), ())
    assert {one.inputs[0]: one.label for one in found.splits["train"]} == {
        str(p): c for p, c in photos.items() if p != broken
    }
    assert found.left_out == {"whose image is missing": ["99"], "unreadable": ["5"]}


def test_unlabelled_test_images_are_no_class(tmp_path, write_photos):
    write_photos(tmp_path / "train", 2), write_photos(tmp_path / "test", 1, "{number}.png")
    found = find_labelled(tmp_path, True, (), ())
    assert list(found.splits) == ["train"] and len(found.left_out["test images without labels"]) == 3


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["no", "yes"], Task("binary", ("no", "yes"))),
        (["TRUE", "true", "False"], Task("binary", ("false", "true"))),
        (["10", "2", "1.0", "1"], Task("multiclass", ("1", "2", "10"))),
        (list(map(str, range(77))) * 3, Task("multiclass", tuple(map(str, range(77))))),
        (["very good", "good", "bad", "very bad"], Task("multiclass", ("bad", "good", "very bad", "very good"))),
        (["0.5", "1", "-3e2"], Task("regression")),
        ([str(age) for age in range(18, 80)], Task("regression")),
        (["a|b", "b", "c|a"], Task("multilabel", ("a", "b", "c"), "|")),
        (['["a, b", "c"]', "['c']", "[]"], Task("multilabel", ("a, b", "c"))),
    ],
)
def test_the_task_follows_from_the_labels(labels, task):
    assert infer_task(labels) == task


def test_the_validation_split_is_stratified_and_ignores_the_order_of_the_rows(tmp_path):
    rows = [
        [f"{label} text {number // 2}", label]
        for label, count in (("a", 400), ("b", 40), ("c", 2))
        for number in range(count)
    ]

    def held_out():
        random.Random(len(rows)).shuffle(rows)
        (tmp_path / "data.csv").write_text(delimited([["text", "label"], *rows]))
        found = find_labelled(tmp_path / "data.csv", False, (), ())
        prepare(found, Task("multiclass", ("a", "b", "c")), of_images=False)
        assert not {one.inputs for one in found.splits["train"]} & {one.inputs for one in found.splits["val"]}
        return sorted(one.inputs[0] for one in found.splits["val"])

    first = held_out()
    assert [sum(text.startswith(label) for text in first) for label in "abc"] == [40, 4, 0] and held_out() == first
