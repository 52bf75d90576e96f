import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from ablate.data.description import describe
from ablate.data.loading import open_test
from ablate.errors import InputError
from tests.data.made_up import as_parquet, files, opened, outcome, save, spec, write_parquet


@pytest.mark.parametrize("cache_bytes", [1, 10**6])
@pytest.mark.parametrize("name", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_parquet_equals_the_folder(photos, folder_outcome, tmp_path, name, cache_bytes):
    save(tmp_path / "assets/logo.png", Image.new("L", (4, 4)))
    assert outcome(spec(as_parquet(photos, tmp_path, name), cache_bytes=cache_bytes)) == folder_outcome


def test_one_parquet_file_with_its_own_columns_equals_the_folder(photos, folder_outcome, tmp_path):
    paths = sorted(photos.glob("*/*/*.png"))
    columns = {"jpg": [path.read_bytes() for path in paths], "kind": [path.parent.name for path in paths]}
    pq.write_table(
        pa.table(columns | {"is_test": [path.parts[-3] == "test" for path in paths]}), tmp_path / "a.parquet"
    )
    assert outcome(spec(tmp_path / "a.parquet")) == folder_outcome


def test_parquet_has_groups_and_an_unlabelled_test_split(photos, tmp_path):
    write_parquet(tmp_path / "train.parquet", files(photos, "train"), patient_id=[at // 3 for at in range(90)])
    write_parquet(tmp_path / "test.parquet", files(photos, "test"), label=[-1] * 12)
    found = describe(spec(tmp_path))[1]
    assert (found["group"], list(found["splits"]), found["test_problems"]) == ("patient_id", ["train", "val"], [])


@pytest.mark.parametrize("labels", [(-1, 1), (-1.0, 1.0), (-1, 0, 1)])
def test_minus_one_means_the_same_however_the_rows_are_sharded(photos, tmp_path, labels):
    def described(folder, shards):
        for number, shard in enumerate(shards):
            (tmp_path / folder).mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist(shard), tmp_path / folder / f"train-{number}.parquet")
        try:
            data = opened(tmp_path / folder)
        except InputError as error:
            return "no label" in str(error)
        return data.classes, data.fingerprint

    paths = files(photos, "train")[: 10 * len(labels)]
    rows = [{"image": path.read_bytes(), "label": labels[at // 10]} for at, path in enumerate(paths)]
    whole = described("whole", [rows])
    assert whole is True if len(labels) == 3 else len(whole[0]) == 2
    assert described("sharded", [rows[:-10], rows[-10:]]) == whole


def test_a_blank_among_minus_one_and_one_is_the_only_row_without_a_label(photos, tmp_path):
    pixels = [path.read_bytes() for path in files(photos, "test")]
    pq.write_table(pa.table({"image": pixels, "label": [-1, 1] * 5 + [None, 1]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 10: no label") as raised:
        opened(tmp_path / "a.parquet")
    assert str(raised.value).count("no label") == 1


def test_a_search_reads_no_test_parquet(photos, tmp_path):
    next(as_parquet(photos, tmp_path).glob("data/test-*")).write_bytes(b"cut")
    data = opened(tmp_path)
    with pytest.raises(InputError, match=r"cannot read .*test-.* as Parquet"):
        open_test(spec(tmp_path), data)


def test_unpacked_images_follow_their_file_and_survive_damage(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("ABLATE_CACHE_DIR", str(cache := tmp_path / "cache"))
    first = opened(path := write_parquet(tmp_path / "a.parquet", files(photos, "train"))).fingerprint
    next(cache.rglob("row-3")).write_bytes(b"")
    assert opened(path).fingerprint == first
    assert opened(write_parquet(path, files(photos, "train")[:60])).fingerprint != first
    assert len(list(cache.rglob("row-*"))) == 60


@pytest.mark.parametrize(
    ("names", "changes", "cause"),
    [
        (["a/train.parquet", "b/train.parquet"], {}, "several data sets: a, b.*source: .*/a`"),
        (["fit.parquet", "holdout.parquet"], {}, "which of fit.parquet, holdout.parquet"),
        (["val.parquet", "test.parquet"], {}, "no Parquet file with train"),
        (["train.parquet"], {"label": [0, 1, 2] * 3 + [0, 1, -1]}, "row 11: no label"),
        (["train.parquet"], {"label": [7] * 12}, "names only 3 classes"),
        (["train.parquet"], {"label": [[0, 1]] * 12}, "label holds list.*multi-label"),
        (["train.parquet"], {"image": [b"?"] * 12}, r"train\.parquet/row-0: empty, or not an image"),
    ],
)
def test_faulty_parquet_is_refused_with_the_cause(photos, tmp_path, names, changes, cause):
    for name in names:
        write_parquet(tmp_path / name, files(photos, "test"), **changes)
    with pytest.raises(InputError, match=cause):
        opened(tmp_path)


def test_pixels_as_lists_in_parquet_are_named(photos, tmp_path):
    with pytest.raises(InputError, match=r"column image holds list.*as an \.npz"):
        opened(write_parquet(tmp_path / "a.parquet", files(photos, "test"), image=[[0, 1]] * 12))
