"""Queries, tables, files and comparisons, on made-up results."""

import dataclasses
import json
import re

import pytest

import tfcluster.bench as bench
from tfcluster import SpecError


def test_rows_are_found_by_any_label(made_up):
    result = made_up()
    assert result.one(size="128MB", contender="stock", metric="aggregate").median == 1e9
    assert len(result.select(op="push")) == 4
    with pytest.raises(LookupError, match="Also give size, contender"):
        result.one(metric="aggregate")
    with pytest.raises(LookupError, match="No row matches"):
        result.one(contender="ray")
    with pytest.raises(LookupError, match='No row has "sizes"'):
        result.select(sizes=4)


def test_a_narrow_screen_cuts_no_figure(made_up, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    bench.show(made_up())
    assert re.search(
        r"128 MB +push +tfcluster +4 GB/s +±1%\n +stock +1 GB/s", capsys.readouterr().out
    )


def test_a_saved_result_loads_as_it_was(made_up, tmp_path):
    bench.save(made_up(), tmp_path / "a.json")
    assert bench.load(tmp_path / "a.json") == made_up()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_unknown_keys_load(made_up, tmp_path, encoding):
    path = tmp_path / "a.json"
    bench.save(made_up(), path)
    path.write_text(json.dumps({**json.loads(path.read_text()), "note": 1}), encoding)
    assert bench.load(path) == made_up()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is not JSON"),
        (lambda text: text[:300], "is not JSON"),
        (lambda text: "[" * 100_000, "is not JSON"),
        (lambda text: "[]", "is not a benchmark result"),
        (lambda text: '{"format": 1, "status": "failed"}', "is not a benchmark result"),
        (lambda text: '{"format": 2}', "has format 2.*Upgrade"),
        (lambda text: text.replace('"median"', '"mean"'), r"damaged at rows\.0\.median"),
        (lambda text: text.replace("4000000000.0", "NaN"), r"damaged at rows\.0\.median"),
        (lambda text: text.replace("4000000000.0", "-1"), r"damaged at rows\.0:"),
        (lambda text: text.replace('"higher"', '"up"'), r"damaged at rows\.0\.better"),
    ],
)
def test_a_bad_file_is_refused(made_up, tmp_path, damage, message):
    path = tmp_path / "a.json"
    bench.save(made_up(), path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(SpecError, match=message):
        bench.load(path)


@pytest.mark.parametrize(
    ("new", "percent", "metrics"),
    [
        ({"rate": 0.8}, 10, {"aggregate"}),
        ({"rate": 0.8}, 25, set()),
        ({"rate": 0.99}, 0, set()),
        ({"rate": 2, "memory": 0.5}, 0, set()),
        ({"memory": 1.2}, 10, {"peak"}),
    ],
)
def test_a_regression_is_beyond_both_the_limit_and_the_spreads(made_up, new, percent, metrics):
    regressions = bench.compare(made_up(), made_up(**new)).regressions(percent)
    assert {change.new.metric for change in regressions} == metrics


def test_a_rise_from_zero_is_a_regression(made_up):
    assert len(bench.compare(made_up(memory=0), made_up()).regressions(1000)) == 4


def test_a_comparison_says_what_it_could_not_compare(made_up, capsys):
    new = dataclasses.replace(made_up(rate=0.5, sizes=(4000, 8)), versions={"numpy": "3"})
    bench.show(bench.compare(made_up(), new))
    out = capsys.readouterr().out
    assert re.search(r"4 GB/s +±1% +2 GB/s +±1% +0\.50 +worse", out)
    assert "Only in the old result: 4, such as 128 MB" in out
    assert "differ in numpy: 2 then, 3 now" in out


def test_unrelated_results_are_refused(made_up):
    with pytest.raises(SpecError, match="two results of one benchmark"):
        bench.compare(made_up(), made_up(benchmark="transfer"))
    with pytest.raises(SpecError, match="no case in common"):
        bench.compare(made_up(), made_up(sizes=(8,)))


@pytest.mark.parametrize(
    ("sizes", "texts"),
    [((4000, 128_000_000), ["size (bytes)", "4 KB", "128 MB"]), ((4000,), ["4 GB/s", "1 GB/s"])],
    ids=["lines", "bars"],
)
def test_a_plot_names_its_axes_and_contenders(made_up, tmp_path, sizes, texts):
    bench.plot(made_up(sizes=sizes), tmp_path / "a.svg")
    drawn = re.findall("<!-- (.*?) -->", (tmp_path / "a.svg").read_text())
    assert {"tfcluster", "stock", "rate of all workers (bytes per second)", *texts} <= set(drawn)
