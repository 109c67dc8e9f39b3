"""Tables as people save them, from the file to the adversarial rows."""

import csv
import gzip
import io
import pickle
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from parts import Constant, linear
from test_cli import report, run
from torch import nn

import advms
from advms import AdvmsError, Pool, PoolInfo, Threat
from advms.data import delimited, sheets

RULES = {"bytes sent": "grow", "seen": "fixed"}


def flows(count=60, seed=0):
    rng = random.Random(seed)
    return [
        {
            "rate": round(rng.gauss(0.002 + 0.002 * (row % 3 == 0), 0.0005), 6),
            "bytes sent": rng.randrange(10**6) + 10**6 * (row % 3 == 0),
            "größe": round(rng.uniform(-5000, 5000), 2),
            "proto": rng.choice(["tcp", "udp", "=1+1"]),
            "seen": 1_700_000_000 + rng.randrange(10**9),
            "kind": "benign" if row % 3 else "attack",
        }
        for row in range(count)
    ]


ROWS = flows()


def text_of(rows=ROWS, separator=",", cell=str, name=str, end="\n", **options):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=separator, lineterminator=end, **options)
    writer.writerows([list(map(name, rows[0])), *(map(cell, row.values()) for row in rows)])
    return content.getvalue()


def saved(folder, content, name="flows.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def comma(cell):
    return str(cell).replace(".", ",")


def grouped(cell):
    return cell if isinstance(cell, str) else f"{cell:,}"


def german(cell):
    return grouped(cell).translate(str.maketrans(",.", ".,"))


def with_blank_rows(text):
    lines = text.splitlines(keepends=True)
    return "".join(["\n", lines[0], "\n", *lines[1:9], ",,,,,\n", "  \n", *lines[9:], "\n\n"])


SAVED = {
    "semicolons": text_of(separator=";"),
    "decimal commas": text_of(separator=";", cell=comma),
    "quoted decimal commas": text_of(cell=comma),
    "thousands": text_of(cell=grouped),
    "German thousands": text_of(separator=";", cell=german),
    "tabs in UTF-16": text_of(separator="\t", end="\r\n").encode("utf-16"),
    "byte-order mark and CRLF": text_of(end="\r\n").encode("utf-8-sig"),
    "CR": text_of(end="\r"),
    "Windows-1252": text_of(separator=";", cell=comma).encode("cp1252"),
    "header in capitals": text_of(name=lambda name: f" {name.upper().replace(' ', '_')} "),
    "spaces and quotes": text_of(cell=lambda cell: f" {cell} ", quoting=csv.QUOTE_ALL),
    "blank rows": with_blank_rows(text_of()),
    "a title": "Flows, by kind, in 2024\n\n" + text_of(),
    "a spreadsheet's title": "sep=;\nkind;;;;;\n;;;;;\n" + text_of(separator=";", cell=comma),
    "empty columns": text_of(end=",,\n"),
    "pandas' index": text_of([{"": number, **row} for number, row in enumerate(ROWS)]),
    "an id": text_of([{"Flow ID": f"f{number}", **row} for number, row in enumerate(ROWS)]),
    "whole numbers as floats": text_of(cell=lambda cell: float(cell) if isinstance(cell, int) else cell),
}


def same(first, second):
    return first.class_names == second.class_names and all(
        getattr(first, split).digest() == getattr(second, split).digest() for split in ("train", "test")
    )


@pytest.fixture(scope="module")
def clean():
    return advms.load_data(ROWS, label="kind", columns=RULES)


def test_a_clean_table_is_scaled_by_its_training_rows(clean):
    assert clean.class_names == ("attack", "benign") and clean.test.y.bincount().tolist() == [4, 8]
    assert clean.train.x.amin(0).tolist() == [0] * 7 and clean.train.x.amax(0).tolist() == [1] * 7
    tested = [ROWS[int(origin.split()[1])] for origin in clean.test.origins]
    assert torch.equal(clean.table.encode(tested), clean.test.x)
    assert [column.name for column in clean.table.columns if column.whole] == ["bytes sent", "seen"]


@pytest.mark.parametrize("way", SAVED)
def test_the_way_of_saving_does_not_matter(tmp_path, clean, way):
    assert same(advms.load_data(saved(tmp_path, SAVED[way]), label="kind", columns=RULES), clean)


def test_parquet_gzip_and_a_file_of_rules(tmp_path, clean):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "flows.parquet")
    rules = saved(tmp_path, '"bytes*" = "grow"\nSeen = "fixed"', "rules.toml")
    for path in (tmp_path / "flows.parquet", saved(tmp_path, gzip.compress(text_of().encode()), "flows.csv.gz")):
        data = advms.load_data(path, label="Kind", columns=rules)
        assert same(data, clean) and data.table.columns == clean.table.columns


def changed(row, **cells):
    return with_blank_rows(text_of([each | cells if number == row else each for number, each in enumerate(ROWS)]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (changed(2, rate=""), r"'rate' in row 6 of .*flows.csv is empty"),
        (changed(20, rate="N/A"), "row 26 .* holds 'N/A', which is not a number"),
        (changed(20, rate="NaN"), "row 26 .* not a number"),
        (changed(20, seen="inf"), "row 26 .* not a finite number"),
        (changed(20, rate="0,5"), "row 26 .* holds '0,5'"),
        (changed(20, proto=""), "'proto' in row 26 .* is empty"),
        (changed(20, kind=""), "label in row 26 .* is empty"),
        (changed(20, kind="Benign"), "row 26 .* Spell each class in one way"),
        (changed(20, kind="0.5"), "classes and not amounts"),
        (changed(20, rate="0|5").replace("|", ","), "Row 26 .* has 7 cells, but the header in row 2 has 6"),
        (text_of([row | {"hash": f"x{row['seen']}"} for row in ROWS]), "'hash' .* 60 different texts.*ignore"),
        (text_of([row | {"Rate": 1} for row in ROWS]), "both named"),
        (text_of(name=lambda name: name.replace("kind", "kinds")), "Did you mean 'kinds'"),
        ('a,kind\n"1,234",x\n"2,500",y\n', "may have decimals or thousands"),
        ("a;kind\n1.234;x\n2.500;y\n", "may have decimals or thousands"),
        ("a,kind\n", "no rows"),
        ("0,0,tcp\n1,2.5,udp\n", "no header that names 'kind'"),
        ("\n\n", "is empty"),
        (b"PK\3\4\0\0", "not text"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_bad_table_is_explained(tmp_path, content, message):
    with pytest.raises(AdvmsError, match=message):
        advms.load_data(saved(tmp_path, content), label="kind")


@pytest.mark.parametrize(("mark", "high"), [(",", 2.5), (".", 2500)])
def test_the_decimal_mark_can_be_given(tmp_path, mark, high):
    path = saved(tmp_path, 'a,label\n"1,234",x\n"2,500",y\n')
    assert advms.load_data(path, decimal=mark).table.columns[0].high == high


def test_tables_past_the_limits_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_LARGEST_BYTES", 10_000)
    with pytest.raises(AdvmsError, match="more than the limit"):
        advms.load_data(saved(tmp_path, gzip.compress(b"0," * 10**6), "big.csv.gz"))
    monkeypatch.setattr(sheets, "MOST_VALUES", 100)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "big.parquet")
    with pytest.raises(AdvmsError, match="60 rows of 6 values"):
        advms.load_data(tmp_path / "big.parquet", label="kind")


def test_a_test_file_is_matched_by_name_and_its_surprises_are_reported(tmp_path):
    saved(tmp_path, text_of(), "train.csv")
    backwards = [dict(reversed(row.items())) for row in flows(9, seed=1)]
    saved(tmp_path, text_of(backwards, ";", comma), "test.csv")
    data = advms.load_data(tmp_path, label="kind")
    assert len(data.train) == 60 and torch.equal(data.test.x, data.table.encode(backwards))
    for cells, message in [
        ({"proto": "icmp"}, "row 11 of .*test.csv has the unknown category 'icmp'"),
        ({"kind": "x"}, "row 11 of .*test.csv is 'x'"),
    ]:
        saved(tmp_path, text_of([*backwards, backwards[0] | cells]), "test.csv")
        with pytest.raises(AdvmsError, match=message):
            advms.load_data(tmp_path, label="kind")


def test_rules_decide_what_a_column_is(tmp_path):
    path = saved(tmp_path, "id,port,up,note,label\n1,80,TRUE,a,1\n2,443,FALSE,b,-1\n3,80.0,true,c,1\n")
    data = advms.load_data(path, columns={"id": "real", "port": "categorical", "note": "ignore"}, test_share=0)
    assert data.train.x.tolist() == [[0, 0, 1, 1], [0.5, 1, 0, 0], [1, 0, 1, 1]] and data.class_names == ("-1", "1")
    assert torch.equal(data.table.encode([{"id": 2, "port": 443, "up": False}]), data.train.x[1:2])
    with pytest.raises(AdvmsError, match=r"'port' in row 3 .* above the column's max"):
        advms.load_data(path, columns={"port": "max=100"})


def test_kaggles_pixel_columns_are_images(tmp_path, sample):
    split = sample.test.first(30)
    rows = [
        {"label": y, **{f"pixel{n}": p for n, p in enumerate(x)}}
        for x, y in zip(split.stored.flatten(1).tolist(), split.y.tolist(), strict=True)
    ]
    path = saved(tmp_path, text_of(rows))
    assert torch.equal(advms.load_data(path, test_share=0).train.x, split.x)
    net = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    answers = advms.predict(Pool([net], info=PoolInfo((1, 28, 28))), path)
    assert [each.label for each in answers] == net(split.x).argmax(1).tolist()


def require_valid(before, after, table, eps):
    spans = {column.name: column.high - column.low for column in table.columns}
    for old, new in zip(before, after, strict=True):
        assert (new["proto"], new["seen"]) == (old["proto"], old["seen"])
        assert type(new["bytes sent"]) is int and new["bytes sent"] >= old["bytes sent"] and new["rate"] >= 0
        assert all(
            abs(new[name] - old[name]) <= eps * spans[name] * (1 + 1e-9) for name in ("rate", "bytes sent", "größe")
        )


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_model_of_ones_own_gets_the_rules_through_the_rows(clean, norm):
    net, test = (
        linear(torch.tensor([[1.0, 1, 1, 1, 0, 0, 1], [0] * 7]), [-1.6, 0]),
        pickle.loads(pickle.dumps(clean)).test,
    )
    result = advms.evaluate(net, test.x[2::2], test.y[2::2], Threat(0.3, norm))
    before = [ROWS[int(origin.split()[1])] for origin in test.origins[2::2]]
    require_valid(before, result.adversarial_rows(), clean.table, 0.3)
    assert result.robust_accuracy < result.clean_accuracy
    assert torch.allclose(clean.table.encode(result.adversarial_rows()), result.adversarial, atol=2e-7)


@pytest.mark.filterwarnings("ignore:Member 0")
def test_training_learns_only_from_valid_rows(clean):
    seen = []

    class Spy(nn.Linear):
        def forward(self, x):
            seen.extend(x.detach().clone() if self.training else [])
            return super().forward(x)

    advms.train(clean, Threat(0.2), 1, model=lambda: Spy(7, 2), epochs=6, learning_rate=0.3)
    originals = {row[6].item(): row for row in clean.train.x}
    offsets = torch.stack([row - originals[row[6].item()] for row in seen])
    steps = offsets[:, 1].double() * clean.table.scale[1]
    assert not offsets[:, 3:].any() and steps.min() == 0 and (steps - steps.round()).abs().max() < 0.25
    assert offsets[:, :3].abs().amax(0).tolist() == pytest.approx([0.2] * 3, abs=1e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    words = "--label", "kind", "--column", "bytes sent:grow", "--column", "seen:fixed", "--eps", 0.1, "--members", 2
    run("train", "--data", saved(folder, text_of(flows(300))), *words, "--epochs", 10, "--out", folder / "pool")
    return folder / "pool", folder / "flows.csv"


def read_back(path):
    with path.open(encoding="utf-8-sig") as file:
        return [
            {name: cell if name in ("proto", "kind") else number_in(cell) for name, cell in row.items()}
            for row in csv.DictReader(file)
        ]


def number_in(text):
    return int(text) if text.isdecimal() else float(text)


def test_the_saved_rows_are_valid_and_score_as_reported(trained, tmp_path):
    printed = report("evaluate", trained[0], "--data", trained[1], "--eps", 0.3, "--save", tmp_path / "proof")
    assert printed["inputs"] == 60 and printed["clean_accuracy"] > 0.9 > printed["robust_accuracy"]
    pool, (before, after) = (
        advms.load_pool(trained[0]),
        (read_back(tmp_path / f"proof/{name}.csv") for name in ("original", "adversarial")),
    )
    require_valid(before, after, pool.info.table, 0.3)
    assert all(row | {"proto": row["proto"].lstrip("'")} in flows(300) for row in before)
    assert "'=1+1" in {row["proto"] for row in after}
    answers = [
        advms.predict(Pool([member], info=pool.info), tmp_path / "proof/adversarial.csv") for member in pool.members
    ]
    right = [[each.name == row["kind"] for each, row in zip(own, after, strict=True)] for own in answers]
    assert np.mean(right) == pytest.approx(printed["robust_accuracy"])


def test_rules_given_to_the_audit_go_over_the_pools(trained):
    words = "evaluate", trained[0], "--data", trained[1], "--eps", 0.3, "--effort", "quick"
    usual, freed, frozen = (
        report(*words, *more) for more in ([], ["--column", "bytes sent:free"], ["--column", "*:fixed"])
    )
    assert freed["robust_accuracy"] < usual["robust_accuracy"] < frozen["robust_accuracy"] == frozen["clean_accuracy"]
    assert "No column can move" in frozen["warnings"][0]


def test_a_resaved_file_has_the_same_test_rows_and_another_file_is_all_test_rows(trained, tmp_path):
    pool = advms.load_pool(trained[0])
    resaved = saved(tmp_path, text_of([dict(reversed(row.items())) for row in flows(300)[::-1]], ";", comma, str.upper))
    assert torch.equal(advms.load_test_split(resaved, pool).x.flip(0), advms.load_test_split(trained[1], pool).x)
    other = saved(tmp_path, text_of(flows(30, seed=5)))
    assert torch.equal(advms.load_test_split(other, pool).x, pool.info.table.encode(flows(30, seed=5)))
    test = advms.load_data(other, label="kind").test
    with pytest.raises(AdvmsError, match="load_test_split"):
        advms.evaluate(pool, test.x, test.y, Threat(0.1))


def test_prediction_matches_columns_by_name(trained, tmp_path):
    rows = [
        {"extra": "x"} | {name: row[name] for name in ("seen", "proto", "größe", "bytes sent", "rate")} for row in ROWS
    ]
    path = saved(tmp_path, "Today\n" + text_of(rows, ";", comma, str.title))
    names = [each["name"] for each in report("predict", trained[0], path)["predictions"]]
    assert np.mean([name == row["kind"] for name, row in zip(names, ROWS, strict=True)]) > 0.9
    assert (
        "no column 'rate'"
        in run("predict", trained[0], saved(tmp_path, text_of(rows).replace("rate", "x")), status=1).stderr
    )


def test_other_rules_make_another_training(trained):
    words = "train", "--data", trained[1], "--label", "kind", "--eps", 0.1, "--epochs", 10, "--out", trained[0]
    assert "column rules" in run(*words, status=1).stderr


def test_a_pool_without_a_table_must_be_told_the_units(tmp_path):
    path, pool = saved(tmp_path, "a,b,label\n0,100.5,0\n10.5,0,1\n"), Pool([linear([[0.0, 0], [1, 0]], [0, -8])])
    with pytest.raises(AdvmsError, match="own_units"):
        advms.load_test_split(path, pool)
    test = advms.load_test_split(path, pool, own_units=True, columns={"a": "radius=3"})
    result = advms.evaluate(pool, test.x, test.y, Threat(0.01))
    assert test.x.tolist() == [[0, 100.5], [10.5, 0]] and result.robust_accuracy == 0.5
    assert 7.5 <= result.adversarial_rows()[1]["a"] <= 8


@pytest.mark.filterwarnings("ignore:Member 0")
def test_balanced_training_keeps_a_rare_class():
    rare = np.arange(3000) % 30 == 0
    data = advms.load_data({"a": np.random.default_rng(0).normal(2 * rare), "label": rare}, test_share=0.5)
    pools = (advms.train(data, Threat(0.05), 1, epochs=3, steps=1, balance=each) for each in (False, True))
    plain, balanced = (advms.evaluate(pool, data.test.x, data.test.y, Threat(0.05), "fgsm") for pool in pools)
    assert plain.class_accuracy[1]["robust_accuracy"] < 0.3
    assert all(entry["robust_accuracy"] > 0.5 for entry in balanced.class_accuracy)


def test_a_pool_that_always_answers_the_majority_is_obvious():
    x, y, names = torch.rand(200, 4), (torch.arange(200) < 10).long(), ("benign", "malware")
    result = advms.evaluate(Pool([Constant(0, 2)], info=PoolInfo(class_names=names)), x, y, Threat(0.1), "fgsm")
    assert result.majority_accuracy == result.robust_accuracy == pytest.approx(0.95)
    assert result.balanced_robust_accuracy == 0.5
    assert "answers 'benign' for 100.0% of the inputs" in result.warnings[-1]
    assert "Majority class" in advms.summary(result)
    x[:, 0] = y
    assert not advms.evaluate(linear([[0.0] * 4, [1, 0, 0, 0]], [0.5, 0]), x, y, Threat(0.1), "fgsm").warnings


@pytest.mark.filterwarnings("ignore:No column can move")
def test_a_sweep_keeps_to_the_rules(trained, tmp_path):
    study = {"training_radii": [0.1], "members": [1, 2], "attack_radii": [0.3], "limit": 16, "training": {"epochs": 3}}
    study["attacks"] = [{"name": "audit", "effort": "quick"}]
    data = {"source": str(trained[1]), "label": "kind"}
    usual, frozen = (
        advms.sweep(study | {"data": data | {"columns": each}}, tmp_path) for each in (RULES, {"*": "fixed"})
    )
    assert all(record.robust_accuracy < record.clean_accuracy for record in usual.records)
    assert all(record.robust_accuracy == record.clean_accuracy for record in frozen.records)
