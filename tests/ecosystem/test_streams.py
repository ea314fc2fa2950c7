"""The pipelines that people write with WebDataset, Hugging Face datasets and tables."""

import pickle
import random
import warnings
from itertools import islice
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_distpart import PartitionedDataModule, PartitionedLoader, PartitionWarning, Stream
from lightning_distpart.order.steps import Layout
from tests.ranks import errors_on_ranks, run_ranks
from tests.streams import write_shards, write_tars
from tests.toys import fit, flat, joined
from tests.trainer.test_resume import stop_after

wds = pytest.importorskip("webdataset")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore:WebDataset.shardshuffle", "ignore:This dataset was shuffled before")
ALL = list(range(48))


def collate(samples):
    return torch.tensor([int(sample.get("id", sample.get("json"))) for sample in samples])


def loader_of(source, **options):
    return PartitionedLoader(source, **{"batch_size": 2, "collate_fn": collate, "drop_last": False} | options)


def ids(loader, steps=None):
    return flat(batch.tolist() for batch in islice(loader, steps))


def passes(source, count=3, **options):
    loader = loader_of(source, **options)
    return [ids(loader) for _ in range(count)]


def passes_that_resume(make, workers=0):
    """Return three passes, having checked that a new source goes on from the middle of the second."""
    unbroken, stopped = passes(make(), num_workers=workers), loader_of(make(), num_workers=workers)
    stopped.set_epoch(1)
    head, resumed = ids(stopped, 3), loader_of(make(), num_workers=workers)
    resumed.load_state_dict(stopped.state_dict())
    assert [head + ids(resumed), ids(resumed)] == unbroken[1:]
    return unbroken


def on_two_ranks(makers, workers=0):
    """Return, by name, each pass's ids on each rank."""

    def job(rank):
        return {name: passes_that_resume(make, workers) for name, make in makers.items()}

    ranks = run_ranks(2, job)
    return {name: list(zip(*(rank[name] for rank in ranks), strict=True)) for name in makers}


def assert_each_once_in_new_orders(results):
    for name, all_passes in results.items():
        orders = [flat(by_rank) for by_rank in all_passes]
        assert [sorted(order) for order in orders] == [ALL] * 3, name
        assert len(set(map(tuple, orders))) == 3, name


@pytest.fixture
def tars():
    return write_tars(8, 6)


def web(urls, **options):
    while True:
        dataset = wds.WebDataset(urls, **{"shardshuffle": False, "nodesplitter": wds.split_by_node} | options)
        if "seed" in options or dataset.seed >= 2100:  # a smaller one is taken for a seed that the user gave
            return dataset


def by_rank(shards):
    return list(shards)[dist.get_rank() :: 2]


def decoded(urls, **options):
    return wds.WebDataset(urls, shardshuffle=False, **options).decode()


@pytest.mark.parametrize(
    "make",
    [
        decoded,
        lambda urls: Stream.from_shards(urls, decoded),
        lambda urls: Stream(decoded(urls, nodesplitter=by_rank), presplit=True),
    ],
    ids=["whole", "shards", "presplit"],
)
def test_a_web_dataset_comes_once_in_each_epoch_of_a_trainer(make):
    data = PartitionedDataModule(make(write_tars(4, 24)), batch_size=4, num_workers=2, collate_fn=collate)
    drawn = flat(joined(run_ranks(2, lambda rank: fit(data, max_epochs=2).trained)))
    assert sorted(drawn[:96]) == sorted(drawn[96:]) == list(range(96))


def pipeline(first, *stages, shuffle=None):
    return wds.DataPipeline(first, *stages, wds.split_by_node, wds.split_by_worker, wds.tarfile_to_samples(), shuffle)


SHUFFLED = {
    "both shuffles": lambda urls: web(urls, shardshuffle=100).shuffle(16),
    "shardshuffle": lambda urls: web(urls, shardshuffle=100),
    "detshuffle=True": lambda urls: web(urls, shardshuffle=100, detshuffle=True),
    "own generator": lambda urls: web(urls).shuffle(16, rng=random),
    "pipeline": lambda urls: pipeline(wds.SimpleShardList(urls), wds.shuffle(100), shuffle=wds.shuffle(16)),
    "detshuffle": lambda urls: pipeline(wds.SimpleShardList(urls), wds.detshuffle(100), shuffle=wds.detshuffle(16)),
    "seed=True": lambda urls: pipeline(wds.SimpleShardList(urls, seed=True)),
    "nested": lambda urls: wds.DataPipeline(web(urls, shardshuffle=100), wds.shuffle(16)),
    "mixed": lambda urls: wds.RandomMix([web(urls).shuffle(16)], longest=True),
}
RESAMPLED = {
    "resampled": lambda urls: web(urls, resampled=True).shuffle(8).with_epoch(24),
    "no splitter": lambda urls: wds.WebDataset(urls, resampled=True, shardshuffle=False).with_epoch(42),
    "deterministic": lambda urls: pipeline(wds.ResampledShards(urls, deterministic=True)).with_epoch(24),
    "function": lambda urls: pipeline(wds.SimpleShardList(urls), wds.resampled()).with_epoch(24),
}
FORMS = {
    "bare": lambda make, urls: make(urls),
    "buffered": lambda make, urls: Stream(make(urls), shuffle_buffer=4),
    "shards": lambda make, urls: Stream.from_shards(urls, make),
    "presplit": lambda make, urls: Stream(make(urls), presplit=True),
}


def in_forms(pipelines, urls, forms=FORMS):
    return {
        (name, form): lambda make=make, form=form: FORMS[form](make, urls)
        for name, make in pipelines.items()
        for form in forms
    }


def test_webdatasets_shuffles_give_each_sample_once_and_resume(tars):
    makers = in_forms(SHUFFLED, tars, ["bare", "presplit"])
    makers |= in_forms({name: SHUFFLED[name] for name in ("both shuffles", "detshuffle")}, tars, ["buffered", "shards"])
    assert_each_once_in_new_orders(on_two_ranks(makers))


@pytest.mark.parametrize(("workers", "form"), [(1, "presplit"), (2, "bare"), (2, "shards")])
def test_webdatasets_shuffles_in_workers(tars, workers, form):
    makers = in_forms({"both": SHUFFLED["both shuffles"]}, tars, [form])
    assert_each_once_in_new_orders(on_two_ranks(makers, workers))


def test_resampling_differs_between_ranks_and_passes_and_resumes(tars):
    for name, all_passes in on_two_ranks(in_forms(RESAMPLED, tars, ["bare", "shards", "presplit"])).items():
        assert len({tuple(own) for by_rank in all_passes for own in by_rank}) == 6, name


def test_a_resampled_shard_ends_so_that_the_others_are_read(tars):
    assert sorted(ids(loader_of(Stream.from_shards(tars, lambda tar: web(tar, resampled=True))), 99)) == ALL
    assert sorted(ids(loader_of(Stream.from_shards(tars, lambda tar: web(tar).repeat())), 99)) == ALL


@pytest.mark.parametrize("presplit", [False, True])
def test_endless_resampling_resumes_in_a_trainer(tars, presplit):
    def data():
        stream = Stream(web(tars, resampled=True).shuffle(8), steps_per_epoch=4, presplit=presplit)
        return PartitionedDataModule(stream, batch_size=2, num_workers=2, collate_fn=collate)

    def job(rank):
        unbroken = fit(data(), max_epochs=3).trained
        stop_after(6, data())
        dist.barrier()
        assert fit(data(), ckpt_path="stopped.ckpt", max_epochs=3).trained == unbroken[6:]
        return unbroken

    first, second = run_ranks(2, job)
    assert first != second


def test_a_presplit_webdataset_splits_by_the_loaders_layout(tars):
    """A spawned worker has no process group to ask."""

    kind = Stream(SHUFFLED["pipeline"](tars), presplit=True)._kind
    shares = [collate(kind.open(1, None, 7, Layout(rank, 2, 1))).tolist() for rank in range(2)]
    assert sorted(flat(shares)) == ALL


@pytest.mark.parametrize("make", [SHUFFLED["detshuffle"], SHUFFLED["both shuffles"], RESAMPLED["resampled"]])
def test_the_users_webdataset_is_not_changed(tars, make):
    dataset = make(tars)
    before = pickle.dumps([stage for stage in dataset.pipeline if hasattr(stage, "epoch")])
    stages, first = list(dataset.pipeline), passes(dataset)
    assert dataset.pipeline == stages
    assert pickle.dumps([stage for stage in stages if hasattr(stage, "epoch")]) == before
    assert passes(dataset) == first


def test_a_cached_webdataset_resumes(tars):
    passes_that_resume(lambda: web(tars, shardshuffle=100).shuffle(16).mcached())


def test_a_webdataset_that_repeats_itself_keeps_its_own_order(tars):
    L.seed_everything(0, verbose=False)
    for dataset in (web(tars, shardshuffle=100), web(tars).shuffle(16, seed=3)):
        assert passes(dataset, 2) == [collate(dataset).tolist()] * 2


@pytest.fixture
def rows(tmp_path):
    files = list(map(str, write_shards([6] * 8)))
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=tmp_path / "cache")


needs_shard = pytest.mark.skipif(not hasattr(datasets.IterableDataset, "shard"), reason="datasets before 3.1")


def shuffled(dataset, seed=0):
    return dataset.shuffle(seed=seed, buffer_size=8)


SPLITS = {
    "skip": lambda rows: rows.skip(16),
    "take": lambda rows: rows.take(16),
    "shuffle, skip": lambda rows: shuffled(rows).skip(16),
    "shuffle, take": lambda rows: shuffled(rows).take(16),
    "skip, shuffle": lambda rows: shuffled(rows.skip(16)),
    "shuffle, map, skip, shuffle": lambda rows: shuffled(shuffled(rows).map(dict).skip(16), 1),
    "filter, shuffle, skip, take": lambda rows: shuffled(rows.filter(lambda row: row["id"] % 6)).skip(8).take(16),
    "filter by index": lambda rows: shuffled(rows).filter(lambda row, index: index % 4, with_indices=True),
    "concatenated": lambda rows: datasets.concatenate_datasets([rows.skip(16), rows.take(2)]),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_hugging_face_split_keeps_its_rows_in_every_pass(rows, name):
    own = collate(SPLITS[name](rows)).tolist()
    orders = passes_that_resume(lambda: SPLITS[name](rows))
    if name == "shuffle, map, skip, shuffle":  # in older versions, the last shuffle by itself changes what is skipped
        own = collate(shuffled(rows).skip(16)).tolist()
    else:
        assert orders[0] == own
    assert all(sorted(order) == sorted(own) for order in orders)
    assert not name.endswith("shuffle") or len(set(map(tuple, orders))) == 3


def test_validation_rows_never_reach_training(rows):
    def job(rank):
        mixed = shuffled(rows)
        data = PartitionedDataModule(mixed.skip(16), mixed.take(16), batch_size=4, num_workers=1, collate_fn=collate)
        model = fit(data, max_epochs=3)
        return flat(model.trained), flat(model.evaluated)

    trained, evaluated = map(flat, zip(*run_ranks(2, job), strict=True))
    assert sorted(trained + evaluated) == sorted(ALL * 3) and not set(trained) & set(evaluated)


def test_a_shuffle_that_cannot_change_is_reported(rows):
    with pytest.warns(PartitionWarning, match=r"add \.shuffle\(seed=0\) after it"):
        passes(shuffled(rows).skip(16), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PartitionWarning)
        passes(shuffled(shuffled(rows).skip(16)), 2)


def test_other_hugging_face_passes_are_those_of_set_epoch(rows):
    dataset = shuffled(rows).map(dict)
    orders = passes(Stream(lambda: dataset))
    assert getattr(dataset, "epoch", 0) == 0
    for epoch, order in enumerate(orders):
        (fresh := shuffled(rows).map(dict)).set_epoch(epoch)
        assert order == collate(fresh).tolist()


@pytest.mark.skipif(not hasattr(datasets.IterableDataset, "state_dict"), reason="datasets before 2.20")
def test_each_opening_has_a_place_of_its_own(rows):
    kind = Stream(rows.map(dict))._kind
    whole, first = collate(kind.open(1, None, 0, Layout(0, 1, 1))).tolist(), kind.open(1, None, 0, Layout(0, 1, 1))
    samples = iter(first)
    head = collate(islice(samples, 8)).tolist()
    list(islice(kind.open(2, None, 0, Layout(0, 1, 1)), 20))
    (again := kind.open(1, None, 0, Layout(0, 1, 1))).load_state_dict(first.state_dict())
    assert head + collate(again).tolist() == head + collate(samples).tolist() == whole


@needs_shard
def test_shuffled_hugging_face_shards_come_once_each(rows):
    in_memory = datasets.Dataset.from_dict({"id": ALL}).to_iterable_dataset(num_shards=8)
    makers = {
        "seeded": lambda: Stream.from_shards(shuffled(rows).map(dict)),
        "unseeded": lambda: Stream.from_shards(shuffled(rows, None).filter(bool)),
        "unseeded, in memory": lambda: Stream.from_shards(shuffled(in_memory, None)),
        "unseeded, twice": lambda: Stream.from_shards(shuffled(shuffled(rows, None), None)),
    }
    assert_each_once_in_new_orders(on_two_ranks(makers))


def names_of(dataset):
    kind = pickle.loads(pickle.dumps(Stream.from_shards(dataset)))._kind
    names = kind.dataset.names()
    return names, [sorted(collate(kind.open(0, shard, 0, Layout(0, 1, 1))).tolist()) for shard in kind.shards]


class Unnamed:
    def __init__(self, start):
        self.start = start


def generate(parts):
    return ({"id": getattr(part, "start", part) + n} for part in parts for n in range(6))


@needs_shard
def test_a_shuffle_seed_for_each_rank_is_refused(rows):
    def job(rank):
        list(PartitionedLoader(Stream.from_shards(shuffled(rows, rank)), batch_size=4, collate_fn=collate))

    assert all("one seed on all ranks" in str(error) for error in errors_on_ranks(2, job, timeout=60))


def test_hugging_face_shards_are_named_by_what_they_are(rows):
    assert names_of(rows)[0] == [(str(path),) for path in sorted(Path().absolute().glob("shard-*"))]
    for dataset in (
        rows,
        datasets.Dataset.from_dict({"id": ALL}).to_iterable_dataset(num_shards=8),
        datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": ALL[::6]}),
    ):
        contents = [dict(zip(*names_of(shuffled(dataset, seed)), strict=True)) for seed in (0, 1, None)]
        assert len(contents[0]) == 8 and contents[0] == contents[1] == contents[2]


@needs_shard
@pytest.mark.skipif(hasattr(datasets.iterable_dataset, "ShufflingConfig"), reason="there the shards stay in order")
def test_shards_without_names_need_one_seed():
    dataset = datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": list(map(Unnamed, ALL[::6]))})
    assert names_of(dataset)[0] == list(range(8))
    assert names_of(shuffled(dataset, 0))[0] == names_of(shuffled(dataset, 0))[0] != names_of(shuffled(dataset, 1))[0]
    with pytest.raises(ValueError, match=r"without a seed.*shuffle\(seed=0\)"):
        Stream.from_shards(shuffled(dataset, None))


def test_from_shards_names_the_version_that_it_needs(rows, monkeypatch):
    monkeypatch.delattr(datasets.IterableDataset, "shard", raising=False)
    with pytest.raises(ValueError, match=r"needs datasets 3\.1 or later"):
        Stream.from_shards(rows)


@needs_shard
def test_a_dataset_that_is_split_by_node_is_not_split_again(rows):
    split_by_node = pytest.importorskip("datasets.distributed").split_dataset_by_node
    with pytest.raises(ValueError, match="presplit=True"):
        Stream.from_shards(split_by_node(rows, 0, 2))
    makers = {"presplit": lambda: Stream(split_by_node(shuffled(rows), dist.get_rank(), 2), presplit=True)}
    assert_each_once_in_new_orders(on_two_ranks(makers))


def table_readers():
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    parquet, scans = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow.dataset")
    return [
        pandas.read_parquet,
        polars.read_parquet,
        polars.scan_parquet,
        parquet.read_table,
        lambda path: parquet.read_table(path).to_batches()[0],
        parquet.ParquetFile,
        parquet.ParquetDataset,
        scans.dataset,
        lambda path: scans.dataset(path).scanner(),
    ]


def test_tables_give_their_rows():
    readers, pandas = table_readers(), pytest.importorskip("pandas")
    rows = [{"id": number, "text": str(number)} for number in range(1100)]
    pandas.DataFrame(rows).to_parquet("all.parquet")
    for read in readers:
        for stream in (Stream(read("all.parquet")), Stream.from_shards(["all.parquet"], read)):
            loader = PartitionedLoader(stream, batch_size=100, collate_fn=list)
            assert flat(loader) == flat(loader) == rows, read


def test_tables_that_cannot_give_rows_are_refused():
    arrow, pandas = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    table = arrow.table({"id": [0, 1]})
    with pytest.raises(TypeError, match="read only once"):
        Stream(table.to_reader())
    assert ids(loader_of(Stream(table.to_reader))) == [0, 1]
    with pytest.raises(TypeError, match="pass that column as a list"):
        Stream.from_shards(pandas.DataFrame({"path": ["a", "b"]}), open)
    with pytest.raises(TypeError, match="Convert it to pandas"):
        Stream(type("DataFrame", (list,), {"columns": ()})())
    with pytest.raises(Exception, match="several columns named 'id'"):
        ids(loader_of(Stream(pandas.DataFrame([[0, 1]], columns=["id", "id"]))))


def test_a_version_1_position_in_an_order_that_was_corrected_gives_a_warning(rows, tars):
    def warns(make, version=1, steps=3):
        stopped = loader_of(make())
        ids(stopped, steps)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loader_of(make()).load_state_dict(stopped.state_dict() | {"version": version})
        return any("may repeat or miss" in str(warning.message) for warning in caught)

    assert warns(lambda: shuffled(rows).skip(16))
    for name, make in SHUFFLED.items():
        assert warns(lambda make=make: make(tars)), name
    assert not warns(lambda: shuffled(rows).skip(16), version=2)
    assert not warns(lambda: shuffled(rows).skip(16), steps=None)
    assert not warns(lambda: Stream([{"id": number} for number in ALL]))


def test_a_web_loader_over_a_stream_that_is_not_split_is_refused_with_a_remedy_that_works():
    urls = write_tars(4, 8)

    def job(rank, wrap):
        dataset = (
            wds.WebDataset(urls, shardshuffle=False, nodesplitter=None).decode().map(lambda sample: sample["json"])
        )
        return flat(fit(wrap(dataset, batch_size=4), strategy="ddp_partitioned").trained)

    errors = errors_on_ranks(2, lambda rank: job(rank, wds.WebLoader))
    assert all("gives all ranks the same batches" in str(error) for error in errors)
    assert sorted(flat(run_ranks(2, lambda rank: job(rank, DataLoader)))) == list(range(32))
