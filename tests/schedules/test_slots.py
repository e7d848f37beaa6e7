"""Schedules moved on by an injected clock, with their jobs run in this process."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import shardscore
from shardscore import InputError, schedule
from shardscore.jobs.dispatch.broker import Broker
from shardscore.jobs.job import Job
from shardscore.jobs.schedules import advance, firing, log
from shardscore.jobs.schedules.definition import Definition
from shardscore.storage import open_store

START = datetime(2020, 3, 1, 12, tzinfo=UTC)
OPTIONS = {"train": "train.csv", "test": "{date}.csv", "k": 1, "id": "key"}


@pytest.fixture(autouse=True)
def _training():
    Path("train.csv").write_text("x,label\n0,a\n9,b\n")


def defined(start=START, cron="0 2 * * *", timezone="UTC", keep=None, **options):
    nightly = log.Schedule(open_store(), "nightly")
    definition = Definition(cron=cron, timezone=timezone, keep=keep, options=OPTIONS | options)
    nightly.append(log.Defined(definition, start))
    return nightly


def fire(nightly):
    firing.fire(nightly, job_id := nightly.current.claim.job_id, Broker(None, nightly.store))
    return job_id


def night(nightly, day, wrong=0):
    """Run the slot of a day in March, on data with so many mistakes in 100 rows."""
    now = START.replace(day=day)
    if wrong is not None:
        rows = "".join(f"k{at},{9 * (at < wrong)},a\n" for at in range(100))
        Path(f"{now:%Y-%m-%d}.csv").write_text(f"key,x,label\n{rows}")
    advance.advance(nightly, now)
    job_id = fire(nightly)
    if wrong is not None:
        shardscore.get_job(job_id).resume(cluster=False)
    advance.advance(nightly, now)
    advance.prune(nightly)
    return schedule.history("nightly")[-1]


@pytest.mark.parametrize(
    ("start", "cron", "expected"),
    [
        ("2020-03-27T12:00Z", "30 2 * * *", ["28 01:30", "29 01:00", "30 00:30"]),
        ("2020-10-23T12:00Z", "30 2 * * *", ["24 00:30", "25 00:30", "26 01:30"]),
        ("2020-10-24T23:40Z", "30 * * * *", ["25 00:30", "25 01:30", "25 02:30"]),
    ],
)
def test_each_slot_is_claimed_once_when_the_clocks_change(start, cron, expected):
    start = datetime.fromisoformat(start)
    rivals = [defined(start, cron, "Europe/Paris"), log.Schedule(open_store(), "nightly")]
    for minutes in range(0, 200 if "* * * *" in cron else 72 * 60, 10):
        for rival in rivals:
            advance.advance(rival, start + timedelta(minutes=minutes))
        if rivals[0].current:
            rivals[0].append(log.Finished("succeeded"))
    history = schedule.history("nightly")
    assert [f"{datetime.fromisoformat(run['slot']):%d %H:%M}" for run in history] == expected
    assert all(run["job_id"] for run in history)


def test_downtime_gives_one_catch_up_run_and_an_unfinished_run_holds_the_next():
    nightly = defined()
    advance.advance(nightly, START.replace(day=5))
    advance.advance(nightly, START.replace(day=6))
    history = schedule.history("nightly")
    assert [run["state"] for run in history] == ["skipped"] * 3 + ["queued", "skipped"]
    assert [run["job_id"] is None for run in history] == [True] * 3 + [False, True]
    assert history[-1]["reason"] == "the last run had not finished"


def test_a_missing_input_fails_its_run_and_the_next_still_fires():
    nightly = defined()
    failed = night(nightly, 2, wrong=None)
    assert (failed["state"], "2020-03-02.csv" in failed["reason"]) == ("failed", True)
    assert night(nightly, 3)["accuracy"] == 1


def test_a_run_whose_only_process_died_does_not_hold_up_the_schedule():
    nightly = defined(test="train.csv", id=None)
    advance.advance(nightly, START.replace(day=2))
    job_id = fire(nightly)
    with Job(nightly.store, job_id).owned(runs_it=True):
        pass
    advance.advance(nightly, START.replace(day=3))
    assert [run["state"] for run in schedule.history("nightly")] == ["failed", "queued"]


def test_the_date_is_the_slots_own_in_its_time_zone():
    definition = Definition(
        cron="0 2 * * *", timezone="Asia/Tokyo", options={"test": "{date:%m/%d}"}
    )
    assert definition.options_for(next(definition.slots_after(START)), None)["test"] == "03/02"


def test_slow_decay_fails_against_the_pin_until_it_is_accepted(cli):
    nightly = defined(baseline="pinned", keep=1)
    runs = [night(nightly, day, wrong) for day, wrong in ((2, 0), (3, 3), (4, 6), (5, 6))]
    assert [run["gate_passed"] for run in runs] == [None, True, False, False]
    assert [job["job_id"] for job in shardscore.list_jobs()] == [
        runs[0]["job_id"],
        runs[3]["job_id"],
    ]
    nightly.append(log.Accepted(runs[3]["job_id"]))
    assert night(nightly, 6, 6)["gate_passed"]
    shardscore.gc(timedelta(0))
    assert [job["job_id"] for job in shardscore.list_jobs()] == [runs[3]["job_id"]]
    advance.advance(nightly, START.replace(day=6))
    assert [run["accuracy"] for run in schedule.history("nightly")] == [1, 0.97, 0.94, 0.94, 0.94]
    assert cli("schedule", "history", "nightly", "--out", "page").out.count("Gate FAILED") == 2
    assert f'href="{runs[3]["job_id"]}.html"' in Path("page/history.html").read_text()
    assert Path(f"page/{runs[3]['job_id']}.html").exists()


def test_the_commands(cli, monkeypatch):
    job = ["--train", "train.csv", "--test", "train.csv", "--k", 1, "--baseline", "pinned"]
    added = cli(
        "schedule", "add", "yearly", "--cron", "0 2 1 1 *", "--timezone", "Europe/Paris", *job
    )
    assert added.out.count("01-01 02:00:00 CET") == 3
    monkeypatch.setenv("SHARDSCORE_STORE", str(Path(".shardscore").absolute()))
    monkeypatch.chdir(".shardscore")
    for action, paused in (("pause", True), ("resume", False)):
        cli("schedule", action, "yearly")
        assert cli("schedule", "list", "--json").json[0]["paused"] is paused
    for _ in range(2):
        job_id = cli("schedule", "run-now", "yearly").out.strip()
        assert "has not finished" in cli("schedule", "run-now", "yearly", code=1).err
        cli("resume", job_id, "--local")
    assert cli("schedule", "accept", "yearly", "--json").json["pinned"] == job_id
    cli("schedule", "remove", "yearly")
    assert cli("schedule", "list", "--json").json == []
    assert len(cli("schedule", "history", "yearly", "--json").json) == 2
    assert "no schedule" in cli("schedule", "pause", "yearly", code=2).err


def test_a_file_is_applied_repeatably():
    text = '[schedules.a]\ncron = "0 2 * * *"\ntrain = "../train.csv"\ntest = "{date}.csv"\nk = 1\n'
    Path("config").mkdir()
    for _ in range(2):
        Path("config/s.toml").write_text(text)
        assert schedule.apply("config/s.toml") == schedule.list_all()
    assert log.Schedule(open_store(), "a").length == 1
    Path("config/s.toml").write_text(text.replace("0 2", "0 3"))
    assert schedule.apply("config/s.toml")[0]["cron"] == "0 3 * * *"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cron": "nightly"}, "--cron"),
        ({"cron": "0 0 30 2 *"}, "--cron"),
        ({"timezone": "Paris"}, "Europe/Paris"),
        ({"k": 3}, "--k is 3"),
        ({"test": "absent.csv"}, "absent"),
        ({"notify_env": "http://127.0.0.1/secret"}, "name of a variable"),
        ({"name": "../up"}, "cannot name"),
    ],
)
def test_add_validates(change, message):
    with pytest.raises(InputError, match=message):
        schedule.add(**{"name": "a", "cron": "0 2 * * *"} | OPTIONS | change)
    assert schedule.list_all() == []
