"""Files in object storage get the guards that local files get.

DuckDB's extension for S3 cannot be installed from a package. So DuckDB is given a file system that
answers to s3:// from a local folder, and everything above it is the real code.
"""

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from prefect_calibration.core import embedded_duckdb
from prefect_calibration.errors import InputError
from tests.site import shift, stream
from tests.sources.reading import assert_reads_as, read
from tests.sources.test_file_sources import CLEAN, save


class Bucket(DirFileSystem):
    protocol = "s3"

    def _join(self, path):
        return super()._join(path.removeprefix("s3://") if isinstance(path, str) else path)

    def modified(self, path):
        return self.fs.modified(self._join(path))


@pytest.fixture(params=["local", "s3"])
def lake(request, site, monkeypatch):
    """The folder of a source that is either local or remote."""
    (folder := site.folder / "bucket" / "lake").mkdir(parents=True)
    connect = embedded_duckdb.connect

    def with_bucket(*arguments):
        connection = connect(*arguments)
        if not connection.filesystem_is_registered("s3"):
            connection.register_filesystem(Bucket(str(site.folder), LocalFileSystem()))
        return connection

    monkeypatch.setattr(embedded_duckdb, "connect", with_bucket)
    source = "s3://bucket/lake" if request.param == "s3" else "bucket/lake/"
    site.set(source=source, outcomes={"table": None})
    return folder


@pytest.mark.long
@pytest.mark.parametrize("suffix", ["parquet", "csv", "csv.gz"])
@pytest.mark.parametrize("table", [None, "scores", "scores/*", "scores/**/*.{}"])
def test_unfinished_files_are_skipped_and_partitions_are_columns(site, lake, suffix, table):
    for name, rows in CLEAN.groupby("site"):
        save(rows.drop(columns="site"), lake / f"scores/site={name}/part.{suffix}")
    leftover = stream(2, 50, truth=shift(3, 0)).assign(id=-CLEAN.id).drop(columns="site")
    save(leftover, lake / f"scores/_temporary/0/site=north/part.{suffix}")
    site.set(predictions={"table": table and table.format(suffix)}, segments=["site"])
    assert_reads_as(site, CLEAN)


@pytest.mark.long
@pytest.mark.parametrize("table", ["scores", "scores.csv", None])
def test_versions_that_look_like_numbers_stay_apart(site, lake, table):
    save(CLEAN.assign(model=["1.1", "1.10"] * 50), lake / "scores.csv", sep=";")
    site.set(predictions={"table": table, "version": "model"})
    if table is None:
        site.set(source=f"{site.settings['source'].rstrip('/')}/scores.csv")
    assert {series.version for series in read(site)[0].tallies} == {None, "1.1", "1.10"}


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("Delta", "_delta_log/00000.json"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Paimon", "manifest/manifest-list-0"),
    ],
)
@pytest.mark.parametrize("table", ["scores", "scores/data", "scores/data/*.parquet"])
def test_a_table_format_is_refused(site, lake, name, metadata, table):
    save(CLEAN, lake / "scores/data/a.parquet")
    (lake / "scores" / metadata).parent.mkdir()
    (lake / "scores" / metadata).write_text("{}")
    site.set(predictions={"table": table})
    with pytest.raises(InputError, match=f"{name} table"):
        read(site)


@pytest.mark.parametrize("inner", ["2024", "model=risk"])
def test_a_table_format_among_plain_folders_is_refused(site, lake, inner):
    for name in ("0", inner, "z"):
        save(CLEAN, lake / "scores" / name / "a.parquet")
    (lake / "scores" / inner / "_delta_log").mkdir()
    (lake / "scores" / inner / "_delta_log/0.json").write_text("{}")
    with pytest.raises(InputError, match=f"{inner} is a Delta table"):
        read(site)


@pytest.mark.long
@pytest.mark.parametrize("glob", ["", "/scores/*", "/**", "/scores/[ab]*.csv"])
def test_odd_names_are_neither_lost_nor_read_by_mistake(site, lake, glob):
    save(CLEAN[:50], lake / "scores/a.csv")
    save(CLEAN[50:], lake / "scores/b?[1].csv")
    for name in (".day=1.csv", "_tmp_day=1.csv", "metadata/a.csv.metadata.json"):
        save(CLEAN.assign(id=-CLEAN.id), lake / "scores" / name)
    source = site.settings["source"].rstrip("/") + glob
    site.set(source=source, predictions={"table": None})
    assert_reads_as(site, CLEAN)


def test_a_malformed_glob_is_explained(site, lake):
    site.set(predictions={"table": "scores/**.parquet"})
    with pytest.raises(InputError, match="must stand alone"):
        read(site)


def test_a_spoilt_file_and_a_missing_table_are_named(site, lake):
    save(CLEAN, lake / "scores/a.parquet")
    save(CLEAN.drop(columns="risk"), lake / "scores/b.parquet")
    with pytest.raises(InputError, match=r"absent in .*lake/scores/b\.parquet"):
        read(site)
    site.set(predictions={"table": "score"})
    with pytest.raises(InputError, match="Did you mean 'scores'"):
        read(site)
