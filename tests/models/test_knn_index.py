"""When an index is built, what it serves, and how it is kept for other processes."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardscore.models.compute.resources import Resources
from shardscore.models.knn import index
from shardscore.models.knn.search import NeighbourSearch
from tests import oracle


def smooth_rows(count, features, seed=0):
    steps = np.random.default_rng(seed).standard_normal((count, features), np.float32)
    return steps.cumsum(axis=1)


def search_of(train, k=5, **options):
    return NeighbourSearch(train, k=k, **{"resources": Resources(threads=2)} | options)


def assert_exact(search, train, test, k=5, metric="l2", scale="none"):
    rows, distances, _ = search.find(test, k)
    np.testing.assert_equal((rows, distances), oracle.neighbours(train, test, k, metric, scale))


@pytest.fixture
def cache(tmp_path):
    def cached_file(name, write):
        path = tmp_path / name
        if write:
            path.unlink(missing_ok=True)
            with path.open("wb") as file:
                write(file)
        return path if path.exists() else None

    return cached_file


@pytest.mark.parametrize(("features", "screen"), [(3, "tree"), (200, "cascade")])
def test_an_index_is_built_only_when_the_queries_pay_for_it(features, screen):
    train, query = smooth_rows(30_000, features), smooth_rows(1, features, seed=1)
    told = search_of(train, expected_queries=10**6)
    told.find(smooth_rows(500, features, seed=2))
    assert +told.answered == {screen: 500}
    search = search_of(train)
    first = search.find(query)
    assert +search.answered == {"scan": 1}
    for _ in range(5000):
        np.testing.assert_equal(search.find(query), first)
        if search.answered[screen]:
            break
    assert search.answered[screen]


@pytest.mark.parametrize("screen", ["tree", "cascade", "bytes"])
def test_one_search_serves_any_k_even_among_copies(screen):
    distinct = smooth_rows(10, 20)
    train = distinct[np.random.default_rng(0).integers(10, size=3000)]
    search = search_of(train, k=2, engine=screen)
    for k in (2, 1, 50, 7, 3000, 2):
        assert_exact(search, train, distinct[:4] + 0.5, k)
    with pytest.raises(ValueError, match="3001 neighbours"):
        search.find(distinct, 3001)
    with pytest.raises(ValueError, match="20 features"):
        search.find(distinct[:, :19])


def test_threads_may_share_a_search_while_it_builds_its_index():
    train, test = smooth_rows(8000, 80), smooth_rows(400, 80, seed=1)
    search, expected = search_of(train), search_of(train, engine="scan").find(test, 40)

    def find(turn):
        count, k = (1, 400, 30)[turn % 3], (5, 40)[turn % 2]
        np.testing.assert_array_equal(search.find(test[:count], k).rows, expected.rows[:count, :k])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(find, range(120)))
    assert len(+search.answered) > 1


@pytest.mark.parametrize("engine", ["numba", "cascade"])
def test_wide_pictures_are_searched_within_the_memory_budget(engine):
    pictures = np.random.default_rng(0).integers(256, size=(104, 224 * 224 * 3), dtype=np.uint8)
    search_of(pictures[:40, :100], engine=engine).find(pictures[:1, :100])  # Compiles.
    budget = 2**28
    tracemalloc.start()
    search = search_of(pictures[:100], engine=engine, resources=Resources(2, budget))
    rows = search.find(pictures[98:]).rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < budget
    assert rows[:2, 0].tolist() == [98, 99]


@pytest.mark.parametrize(
    ("features", "screen", "metric"),
    [(4, "tree", "l2"), (100, "cascade", "l1"), (100, "cascade", "cosine")],
)
def test_a_kept_index_is_used_for_few_queries_and_not_built_again(
    features, screen, metric, cache, monkeypatch
):
    train, test = smooth_rows(30_000, features), smooth_rows(40, features, seed=1)
    search_of(train, metric=metric, engine=screen, cache=cache).find(test)
    monkeypatch.delattr(index, f"build_{screen}")
    second = search_of(train, metric=metric, cache=cache, expected_queries=200)
    assert_exact(second, train, test, metric=metric)
    assert +second.answered == {screen: 40}


def test_each_metric_scaling_and_k_keeps_its_own_index(cache, tmp_path):
    train, test = smooth_rows(2000, 40), smooth_rows(10, 40, seed=1)
    variants = [{}, {"metric": "l1"}, {"metric": "cosine"}, {"scale": "standard"}, {"k": 9}]
    for options in variants * 2:
        assert_exact(
            search_of(train, engine="cascade", cache=cache, **options), train, test, **options
        )
    assert len(list(tmp_path.iterdir())) == len(variants)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-64],
        lambda content: b"x" + content[1:],
        lambda content: content[:40_000] + bytes(4096) + content[44_096:],
    ],
    ids=["empty", "cut short", "header", "zeroed page"],
)
def test_a_damaged_index_is_a_miss_and_is_replaced(damage, cache, tmp_path):
    train, test = smooth_rows(2000, 40), smooth_rows(10, 40, seed=1)
    search_of(train, engine="cascade", cache=cache).find(test)
    (path,) = tmp_path.iterdir()
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    assert_exact(search_of(train, engine="cascade", cache=cache), train, test)
    assert path.read_bytes() == sound


def test_a_cache_that_cannot_be_used_is_no_error():
    def full_disk(name, write):
        raise OSError(28, "No space left on device")

    train, test = smooth_rows(2000, 40), smooth_rows(10, 40, seed=1)
    for engine in ("numba", "cascade"):
        assert_exact(search_of(train, engine=engine, cache=full_disk), train, test)
