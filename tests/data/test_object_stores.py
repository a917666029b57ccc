"""DATA at s3:// and gs://."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from pyarrow import fs

import dpads
from dpads import InputError
from dpads.data.ads.reader import summarize
from dpads.data.formats import textfile
from dpads.data.storage import file
from dpads.data.synth.ads import generate
from tests.data import object_stores
from tests.data.logs import read, refusal, sales
from tests.helpers import SCHEMA, make_frame

ADS = dpads.Schema.display_ads()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A bucket `logs`. Its `put` writes to the server, and dpads reads through the proxy."""
    if not object_stores.WEED:
        pytest.skip("SeaweedFS is absent; CONTRIBUTING.md says how to install it")
    with (
        object_stores.seaweedfs(tmp_path_factory.mktemp("s3")) as port,
        object_stores.serving(object_stores.Proxy, upstream=port, drops=0, seen=[]) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            **object_stores.KEYS,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        direct = fs.S3FileSystem(
            endpoint_override=f"http://127.0.0.1:{port}",
            region="us-east-1",
            allow_bucket_creation=True,
        )
        direct.create_dir("logs")

        def put(key, content):
            with direct.open_output_stream(f"logs/{key}", compression=None) as stream:
                stream.write(content)

        proxy.put = put
        yield proxy


def as_csv(frame):
    return frame.to_csv(index=False).encode()


@pytest.mark.slow
def test_a_clusters_workers_read_from_the_store(s3, tmp_path):
    frame = make_frame()
    for number, part in enumerate((frame[:100], frame[100:])):
        s3.put(f"parts/{number}.parquet", part.to_parquet())
    dpads.prepare("s3://logs/parts", tmp_path / "stores", SCHEMA, cluster=1)
    assert summarize(tmp_path / "stores", SCHEMA) == summarize(frame, SCHEMA)


@pytest.mark.slow
def test_a_listing_of_several_pages_is_read_whole_and_in_order(s3):
    frame = sales(shop="a b/c")
    parts = {f"paged/shop=a b%2Fc/part-{n}.csv": b"" for n in range(1050)}  # A page has 1,000.
    for row, key in enumerate(list(parts)[::35]):
        parts[key] = as_csv(frame[row : row + 1].drop(columns="shop"))
    parts |= {"paged/_SUCCESS": b"", "paged_too/part.csv": as_csv(frame)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(s3.put, parts, parts.values()))
    assert read("s3://logs/paged/") == read(frame)
    assert any("continuation-token" in path for path, _ in s3.seen)
    assert read("s3a://logs/paged/shop=a b%2Fc/part-70.csv") == read(frame[2:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz", "log.parquet"])
def test_a_long_file_streams_and_a_dropped_connection_loses_no_row(
    s3, cli, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(file, "SMALL_BYTES", 1 << 18)
    monkeypatch.setattr(textfile, "BLOCK_CHARS", 1 << 18)
    table = pa.table(next(generate("display-ads", 20_000)))
    pq.write_table(table, stream := pa.BufferOutputStream(), row_group_size=5000)
    text = as_csv(table.to_pandas())
    content = {"csv": text, "gz": gzip.compress(text, 1), "parquet": stream.getvalue()}
    s3.put(name, content := content[name.rpartition(".")[2]])
    s3.drops, s3.seen = 2, []
    url = f"s3://logs/{name}"
    assert cli("inspect", url, "--json") == read(table, ADS)
    assert s3.drops == 0
    assert max(size for _, size in s3.seen) < len(content) / 2
    s3.drops = 1000
    message = cli("prepare", url, "--out", tmp_path / "store", code=2).stderr
    s3.drops = 0
    assert url in message
    assert "can be tried again" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_delta_table_in_a_bucket_is_read_by_its_log(s3, tmp_path):
    for rows in (sales(9), sales()):
        write_deltalake(tmp_path, pa.table(rows), partition_by=["shop"], mode="overwrite")
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        s3.put(f"lake/sales/{path.relative_to(tmp_path)}", path.read_bytes())
    assert read("s3://logs/lake") == read("s3://logs/lake/sales") == read(sales())
    assert read("s3://logs/lake/sales/shop=shop2") == read(sales()[20:])


@pytest.mark.slow
def test_mistakes_are_named(s3, monkeypatch):
    s3.put("store/dpads-store.json", b"{}")
    s3.put("one.csv", as_csv(sales()))
    for data, message in [
        ("s3://logs/absent", "s3://logs/absent does not exist"),
        ("s3://absent/log.csv", "does not exist"),
        ("s3://logs/store", "prepared store, which is read from disk"),
        (["s3://logs/one.csv", "s3a://logs/one.csv"], "given twice"),
    ]:
        with pytest.raises(InputError, match=message):
            read(data)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="Check the credentials"):
        read("s3://logs/one.csv")


def test_a_folder_in_a_mock_of_gcs():
    objects = {
        f"sales/shop={shop}/part.csv": as_csv(rows.drop(columns="shop"))
        for shop, rows in sales().groupby("shop")
    }
    with object_stores.serving(object_stores.Gcs, objects=objects, denied=None) as server:
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http"
        assert read(f"gs://anonymous@logs/sales?{options}&retry_limit_seconds=5") == read(sales())


def test_a_failed_look_for_a_tables_log_does_not_pass_for_no_log():
    objects = {"sales/day=1/part.csv": as_csv(sales())}
    with object_stores.serving(object_stores.Gcs, objects=objects, denied="_delta_log") as server:
        options = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http"
        message = refusal(f"gs://anonymous@logs/sales/day=1?{options}&retry_limit_seconds=5")
    assert "gs://logs/sales cannot be searched for the log of a Delta table" in message


@pytest.mark.parametrize(
    ("url", "message"),
    [("hdfs://127.0.0.1/log", "Use s3:// or gs://"), ("s3://id:key/1@logs/log", "secret key")],
)
def test_a_url_that_cannot_be_used_is_refused_before_any_request(cli, url, message):
    assert message in (said := cli("inspect", url, code=2).stderr)
    assert "key/1" not in said
