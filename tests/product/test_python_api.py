import shutil

import numpy as np
import pytest

import shardscore
from shardscore.jobs.options import clean_options
from shardscore.jobs.spec import JobSpec
from shardscore.wording import as_keywords
from tests.harness import blobs
from tests.product import keywords

X, Y = blobs()["train"]


def test_every_job_option_is_a_typed_keyword_and_has_a_heading_in_the_help(cli):
    assert {"train", "test", *shardscore.JobOptions.__annotations__} == set(
        JobSpec.__struct_fields__
    )
    assert keywords.words(keywords.STUB.read_text()) == keywords.words(keywords.stub())
    for command in ("run", "submit", "neighbours"):
        shown = cli(command, "--help").out
        assert shown.index("Data:\n  --train ") < shown.index("--shard-rows")
        assert shown.partition("Other:\n")[2].count("--") == 1


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: shardscore.run(**blobs(), n_neighbors=3), "Did you mean k"),
        (lambda: shardscore.run(**blobs(), metric="euclidean"), "^`metric` .* l2, l1, cosine"),
        (lambda: shardscore.run(**blobs(), shard_rows=0), "^`shard_rows` cannot be 0"),
        (lambda: shardscore.run(**blobs(), workers="2"), "workers must be a whole number"),
        (lambda: shardscore.run(X, Y), r"run\(\(X, y\), \(X_test, y_test\)\)"),
        (lambda: shardscore.run(X, Y.tolist()), "look like features and labels"),
        (lambda: shardscore.run((np.eye(2), [0, 1]), np.eye(2)), r"^`k` is 5, .* Lower `k`"),
        (lambda: shardscore.gc(30), r"timedelta\(days=30\)"),
    ],
)
def test_mistakes_are_named_in_pythons_terms(call, complaint):
    with pytest.raises(shardscore.InputError, match=complaint):
        call()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("Pass `--ignore ticket`, or `--id 'User ID'`.", "Pass ignore='ticket', or id='User ID'."),
        ("Use `--label -1` or `--decimal ,` for it.", "Use label=-1 or decimal=',' for it."),
        ("--max-drop needs a job. Give --baseline.", "`max_drop` needs a job. Give `baseline`."),
        (
            "Start `shardscore worker --allow-python m`.",
            "Start `shardscore worker --allow-python m`.",
        ),
        ("Choose among --c values.", "Choose among `c` values."),
        ("File a--k.csv, and pip's --user.", "File a--k.csv, and pip's --user."),
    ],
)
def test_flags_become_keywords(flags, expected):
    assert as_keywords(flags) == expected


def test_numbers_may_lack_their_leading_zero():
    assert clean_options({"min_accuracy": ".99", "c": ".1,1"}) == {
        "min_accuracy": 0.99,
        "c": (0.1, 1),
    }


def test_the_command_line_still_names_flags(cli):
    assert "--shard-rows cannot be" in cli("run", "--shard-rows", 0, code=2).err


def test_a_result_whose_store_is_gone_says_so():
    result = shardscore.run(**blobs(), store="temporary")
    shutil.rmtree("temporary")
    with pytest.raises(shardscore.JobFailedError, match="has been removed from"):
        _ = result.predictions


def test_help_and_reports_show_only_the_options_that_bear_on_them(cli):
    offered = cli("evaluate", "--help").out
    assert "--scores" in offered
    assert not {"--tensorboard", "--k", "--train", "--encoder"} & set(offered.split())
    assert not {"--epochs", "--min-accuracy"} & set(cli("neighbours", "--help").out.split())
    given = shardscore.evaluate({"label": [0, 1], "guess": [0, 1]}, "guess")
    assert not {"k", "epochs", "top_n"} & given.report["options"].keys()
    assert "epochs" not in given.html()
    assert {"k", "epochs", "temperature"} & shardscore.run(**blobs()).report["options"].keys() == {
        "k"
    }
