"""Which files of a folder are read, and the columns that partitions give."""

import gzip
import os
from urllib.parse import quote

import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from dpads import Column, InputError, Schema
from dpads.data.ads.reader import columns_for, read_table
from dpads.data.ads.scan import read_blocks
from dpads.data.formats import delimited
from dpads.data.formats.records import preview
from dpads.data.storage.locations import Location
from tests.data.logs import SCHEMA, read, refusal, sales, save

SHOPS = ["007", "a/b=c d%", None]


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl"])
def test_partition_values_are_read_as_written(tmp_path, suffix):
    frame = sales(shop=[shop for shop in SHOPS for _ in range(10)])
    for number, shop in enumerate(SHOPS):
        value = quote(shop, "") if shop else "__HIVE_DEFAULT_PARTITION__"
        part = frame[10 * number : 10 * number + 10].drop(columns="shop")
        save(part, tmp_path / f"_day={number}" / f"Shop={value}" / f"part{suffix}")
    assert read(tmp_path) == read(frame)
    assert read(sorted(tmp_path.iterdir())[1:]) == read(frame[10:])
    columns, _, text = preview(tmp_path)
    assert columns["Shop"].to_pylist()[::10] == ["007", "a/b=c d%", ""]
    assert {"_day", "Shop"} <= text


def test_pyarrows_partitions_read_also_by_the_label_and_with_no_other_column(tmp_path):
    ds.write_dataset(
        pa.table(sales()),
        tmp_path,
        format="parquet",
        partitioning=["shop", "sold"],
        partitioning_flavor="hive",
    )
    expected = sales().sort_values(["shop", "sold"], kind="stable")
    assert read(tmp_path) == read(expected)
    only_public = columns_for(SCHEMA, label=False, sensitive=False)
    found, own = (read_table(data, SCHEMA, only_public).public for data in (tmp_path, expected))
    assert found.tolist() == own.tolist()


def test_hives_parts_have_no_header_and_may_hold_their_partition_column_too(tmp_path):
    for shop, rows in sales().groupby("shop"):
        for name, part in {"hive": rows.drop(columns="shop"), "kept": rows}.items():
            save(part, tmp_path / name / f"shop={shop}" / "000000_0", sep="\x01", header=False)
    assert read(tmp_path / "hive") == read(tmp_path / "kept") == read(sales())


def test_side_files_and_empty_parts_pass_without_a_word(tmp_path, caplog):
    save(sales()[:9], tmp_path / "licensed.csv")
    save(sales()[9:], tmp_path / "readme_clicks.csv")
    side = (
        "_SUCCESS .part.crc _committed_12 LICENSE README.md Thumbs.db ~$a.csv a_$folder$ .git/HEAD"
    )
    side += " schema.pbtxt _file_list.txt _metadata.json .merlin/schema.json config.yaml"
    for name in side.split():
        save("not data", tmp_path / name)
    for name, content in {"0.csv": "", "1.gz": gzip.compress(b""), "2.csv": sales()[:0]}.items():
        save(content, tmp_path / name)
    assert read(tmp_path) == read(sales())
    assert not caplog.text


@pytest.mark.parametrize(
    "name", ["_temporary/0/a.csv", "_a.csv", ".a.csv", ".old/a.csv", "readme 2"]
)
def test_a_file_that_is_passed_over_is_named(tmp_path, caplog, name):
    save(sales(), tmp_path / "part.csv")
    save(sales(9), tmp_path / name)
    assert read(tmp_path) == read(sales())
    assert caplog.text.count(name.split("/")[0]) == 1
    assert read(tmp_path / name) == read(sales(9))


def test_a_folder_is_listed_once_by_train(tmp_path, cli, monkeypatch):
    save(sales(60), tmp_path / "log" / "part.csv")
    toml = save('[columns]\nsold = "label"\nshop = "categorical"', tmp_path / "schema.toml")
    listed = []
    listing = Location.listing
    monkeypatch.setattr(Location, "listing", lambda *a: listed.append(a) or listing(*a))
    cli("train", tmp_path / "log", "--schema", toml, "--epsilon", 4, "--out", tmp_path / "run")
    assert len(listed) == 1


def test_links_are_followed_and_no_folder_is_read_twice(tmp_path, caplog):
    save(sales()[:9], (log := tmp_path / "log") / "day_2" / "part.csv")
    save(sales()[9:], tmp_path / "disk" / "part.csv")
    links = {
        "day_10": "../disk",
        "a_latest": "day_2",
        "day_2/up": "..",
        "z": "../disk",
        "top": "..",
    }
    for name, target in links.items():
        (log / name).symlink_to(target)
    assert read(log) == read(sales())
    assert caplog.text.count("not read a second time") == 4


@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda p: p.symlink_to("gone"), lambda p: p.symlink_to(p)]
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, make):
    save(sales(), tmp_path / "day_1.csv")
    make(tmp_path / "day_2.csv")
    with pytest.raises(InputError, match=r"day_2\.csv is not a regular file"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("kind", "mark"),
    [
        ("Iceberg", "metadata/00001-abc.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Paimon", "snapshot/snapshot-1"),
    ],
)
def test_a_table_whose_log_we_cannot_read_is_refused_wherever_it_is_entered(tmp_path, kind, mark):
    part = save(sales(), tmp_path / "table" / "data" / "part.parquet")
    save("{}", tmp_path / "table" / mark)
    for path in (tmp_path, tmp_path / "table", part.parent, part):
        with pytest.raises(InputError, match=f"table is an Apache {kind} table"):
            read(path)


def test_a_streaming_sink_is_read_without_the_files_that_it_never_committed(tmp_path, caplog):
    for name, rows in {"a b": sales()[:9], "c": sales()[9:], "retried": sales()[9:]}.items():
        save(rows, tmp_path / f"{name}.parquet")
    for batch, name in {"9.compact": "a%20b", "10": "c"}.items():
        entry = f'{{"path":"hdfs://elsewhere/sink/{name}.parquet","size":1,"action":"add"}}'
        save(f"v1\n{entry}", tmp_path / "_spark_metadata" / batch)
    assert read(tmp_path) == read(sales())
    assert "retried.parquet went unread" in caplog.text
    (tmp_path / "c.parquet").unlink()
    with pytest.raises(InputError, match=r"lacks c\.parquet"):
        read(tmp_path)


def test_a_glob_does_not_bring_in_the_text_files_that_a_sink_never_committed(tmp_path):
    done = save(sales(9), tmp_path / "part-0.csv")
    failed = save(sales(7), tmp_path / "part-1.csv")
    save('v1\n{"path":"file:///sink/part-0.csv"}', tmp_path / "_spark_metadata" / "0")
    assert read(done) == read(sales(9))
    assert "part-1.csv lies in the Spark streaming table" in refusal([done, failed])


@pytest.mark.parametrize("options", [{}, {"header": False}])
def test_small_files_are_sampled_once_and_become_one_block(tmp_path, monkeypatch, options):
    for number in range(30):
        save(sales()[number : number + 1], tmp_path / f"part-{number}.csv", **options)
    samples, take = [], delimited.take_sample
    monkeypatch.setattr(delimited, "take_sample", lambda *a: samples.append(a) or take(*a))
    (block,) = read_blocks(tmp_path, SCHEMA, columns_for(SCHEMA))
    assert (block.rows, len(samples)) == (30, 1)
    assert block.locate(17).endswith(f"part-17.csv, line {1 if options else 2}")


def test_parts_may_differ_in_format_layout_and_type(tmp_path):
    parts = [sales()[start : start + 3] for start in range(0, 30, 3)]
    save(parts[0], tmp_path / "0.csv", header=False)
    save(parts[1], tmp_path / "1.csv")
    save(parts[2][["price", "shop", "sold"]], tmp_path / "2.csv")
    save(parts[3], tmp_path / "3.csv", header=False, sep=";")
    save(parts[4].to_csv(index=False).rstrip(), tmp_path / "4.csv")
    save(parts[5], tmp_path / "5.csv")
    save(parts[6], tmp_path / "6.jsonl")
    save(parts[7].astype(str), tmp_path / "7.parquet")
    for number in (8, 9):
        save(parts[number].astype({"shop": "category"}), tmp_path / f"{number}.parquet")
    assert read(tmp_path) == read(sales())


@pytest.mark.parametrize(
    ("broken", "message"),
    [("1,a,x\n", "line 2, column price"), ('1,"a,1\n', "line 2: a quote"), ("1,a\n", "line 2")],
)
def test_a_broken_part_is_named_among_many(tmp_path, broken, message):
    for number in range(5):
        save("sold,shop,price\n" + (broken if number == 3 else '0,"b",1\n'), tmp_path / str(number))
    with pytest.raises(InputError, match=f"/3, {message}"):
        read(tmp_path)


def test_dictionaries_of_many_parts_do_not_overflow_their_indices():
    frame = sales(300, shop=[f"shop{number}" for number in range(300)])
    tables = [pa.table(frame[n : n + 100].astype({"shop": "category"})) for n in (0, 100, 200)]
    assert read(tables) == read(frame)


def test_a_file_with_its_partition_column_is_not_taken_for_one_with_an_id(tmp_path):
    schema = Schema((*SCHEMA.columns[:2], Column("zip", "categorical"), Column("user", "user")))
    frame = sales(shop="3", zip="z", user=range(30)).drop(columns="price")
    save(frame, tmp_path / "whole/shop=3/a.csv", header=False)
    rest = frame.drop(columns="shop").assign(trailing="")
    save(rest, tmp_path / "rest/shop=3/a.csv", header=False)
    assert (
        read(tmp_path / "whole", schema) == read(tmp_path / "rest", schema) == read(frame, schema)
    )


@pytest.mark.parametrize("broken", ["1\ta\t1\n" * 9 + "1\t2\n", "1\t2\n" * 10])
def test_one_parts_stripped_tabs_do_not_excuse_anothers_lost_cell(tmp_path, broken):
    save("sold\tshop\tprice\n" + "1\ta\t1\n1\ta\n" * 5, tmp_path / "1.tsv")
    save("sold\tshop\tprice\n" + broken, tmp_path / "2.tsv")
    with pytest.raises(InputError, match=r"2\.tsv.*2 of 3 columns"):
        read(tmp_path, Schema(SCHEMA.columns, stripped_tabs=True))


def test_databricks_markers_rule_out_replaced_and_unfinished_parts(tmp_path, caplog):
    for job in (1, 2, 3):
        save(sales(10 * job), tmp_path / f"day/part-0-tid-{job}-a.parquet")
        save("", tmp_path / f"day/_started_{job}")
    save('{"added":["part-0-tid-1-a.parquet"],"removed":[]}', tmp_path / "day/_committed_1")
    save('{"added":[],"removed":["part-0-tid-1-a.parquet"]}', tmp_path / "day/_committed_2")
    assert read(tmp_path) == read(sales(20))
    assert "tid-1-a.parquet, day/part-0-tid-3" in caplog.text


def test_json_takes_its_partitions_value_row_by_row_and_is_not_just_any_json(tmp_path, caplog):
    save('{"sold": 0, "price": 0}\n{"sold": 0, "price": 1, "shop": "b"}', tmp_path / "shop=a/1")
    save('{"sold": 0}', tmp_path / "shop=a/2")
    assert read(tmp_path) == read(sales(3, shop=list("aba"), price=[0, 1, None]))
    assert "shop=a/2 has price" in caplog.text
    save('{"rows": 3}', tmp_path / "stats.json")
    with pytest.raises(InputError, match=r"stats\.json: no column named shop"):
        read(tmp_path)
