import numpy as np
import pytest

import shardscore
from tests import harness, oracle


def score(training, queries, truth=None, dtype=float, **options):
    """`training` is a list of (value, label)."""

    def rows(values):
        return np.array(values, dtype).reshape(len(values), -1)

    values, labels = zip(*training, strict=True)
    test = rows(queries) if truth is None else (rows(queries), truth)
    return shardscore.run((rows(values), list(labels)), test, **{"k": 1} | options)


def first(result):
    return result.predictions.to_pylist()[0]


@pytest.mark.parametrize("engine", ["numba", "tensorflow"])
def test_precision_is_not_lost(engine):
    cancelling = score([(10003, "a"), (10001, "b")], [10000], dtype="f4", engine=engine)
    assert first(cancelling)["prediction"] == "b"
    row = first(
        score([(2050, "a"), (2049, "b")], [2049], dtype="f4", engine=engine, neighbours=True)
    )
    assert (row["prediction"], row["distances"]) == ("b", [0])


def test_bytes_do_not_overflow():
    assert first(score([(16, "a"), (1, "b")], [0], dtype="u1"))["prediction"] == "b"
    assert first(score([(200, "a"), (9, "b")], [10], dtype="u1", metric="l1"))["prediction"] == "b"


def test_equal_distances_go_to_the_earlier_row():
    result = score([(value, "a") for value in (1, -1, 1, -1, 0)], [0], k=3, neighbours=True)
    assert first(result)["neighbours"] == [4, 0, 1]


@pytest.mark.parametrize(("ties", "winner"), [("smallest", "a"), ("nearest", "b")])
def test_a_tied_vote_follows_the_rule_and_is_marked(ties, winner):
    row = first(score([(1, "b"), (2, "a")], [0], k=2, ties=ties))
    assert (row["prediction"], row["tied"]) == (winner, True)


def test_labels_order_as_numbers_only_when_all_are():
    assert first(score([(1, "10"), (2, "9")], [0], k=2))["prediction"] == "9"
    assert first(score([(1, "10"), (2, "9"), (50, "x")], [0], k=2))["prediction"] == "10"


def test_k_above_the_training_size_is_refused_before_any_job_exists():
    with pytest.raises(shardscore.InputError, match=r"\b5\b.*\b3\b"):
        score([(0, "a"), (1, "a"), (2, "b")], [0], k=5)
    assert shardscore.list_jobs() == []


def test_a_zero_vector_has_no_cosine_distance():
    training = [((1, 0), "a"), ((0, 1), "b")]
    result = score(training, [(2, 0), (0, 0)], metric="cosine")
    assert result.predictions["prediction"].to_pylist() == ["a"]
    assert result.rejected["row"].to_pylist() == [1]
    with pytest.raises(shardscore.InputError, match=r"Row 2 .*zero vector"):
        score([*training, ((0, 0), "a")], [(2, 0)], metric="cosine")


def test_a_low_temperature_does_not_overflow():
    training = [((1, 0), "b"), ((0.96, 0.28), "a"), ((0.96, 0.28), "a")]
    options = {"k": 3, "metric": "cosine", "weights": "temperature", "temperature": 0.01}
    row = first(score(training, [(100, 0)], **options))
    assert (row["prediction"], round(row["confidence"], 3)) == ("b", 0.965)


def test_a_class_with_no_votes_is_never_a_top_n_hit():
    report = score([(0, "a"), (5, "b"), (9, "c")], [0, 0, 0], ["a", "b", "c"]).report
    assert set(report["top_n"].values()) == {1 / 3}


def test_test_values_are_not_forced_into_the_training_dtype():
    training = np.array([[0], [1], [255]], np.uint8), ["a", "b", "c"]
    result = shardscore.run(training, np.array([[0.6], [-1], [256]]), k=1)
    assert result.predictions["prediction"].to_pylist() == ["b", "a", "c"]


@pytest.mark.parametrize("ties", ["smallest", "nearest"])
@pytest.mark.parametrize("main", ["uniform", "distance", "temperature"])
def test_each_variant_of_a_sweep_votes_as_the_oracle_does(ties, main):
    data = {name: (np.rint(x), y) for name, (x, y) in harness.blobs(test=150, features=4).items()}
    ks, weights = [4, 1, 9], list(dict.fromkeys([main, "uniform", "distance", "temperature"]))
    options = {"k": ks, "weights": weights, "ties": ties, "temperature": 0.5}
    table = shardscore.run(**data, **options, probabilities=True).predictions.to_pydict()
    rows, distances = oracle.neighbours(data["train"][0], data["test"][0], 9)
    for k, weighting in ((k, weighting) for k in ks for weighting in weights):
        pairs = zip(data["train"][1][rows[:, :k]], distances[:, :k], strict=True)
        winners, shares, tied = zip(
            *(oracle.vote(*p, weighting, ties, 0.5) for p in pairs), strict=True
        )
        assert table[f"prediction_k{k}_{weighting}"] == list(winners)
        if (k, weighting) == (4, main):
            assert (table["prediction"], table["tied"]) == (list(winners), list(tied))
            np.testing.assert_allclose(table["confidence"], shares)
            np.testing.assert_allclose(np.max(table["probabilities"], axis=1), shares)


def test_neighbours_of_a_sample_are_rows_of_the_input():
    data = harness.blobs()
    table = shardscore.run(**data, k=1, train_rows=100, test_rows=50, neighbours=True).predictions
    gaps = (
        data["train"][0][np.ravel(table["neighbours"].to_pylist())] - data["test"][0][table["row"]]
    )
    assert len(table) == 50
    np.testing.assert_allclose(
        np.linalg.norm(gaps, axis=1), np.ravel(table["distances"].to_pylist())
    )
