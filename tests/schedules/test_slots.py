"""Schedules moved on by an injected clock, with their jobs run in this process."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

import pytest

import shardscore
from shardscore import InputError, schedule
from shardscore.jobs.job import Job
from shardscore.jobs.schedules import advance, log
from shardscore.jobs.schedules.definition import Definition
from shardscore.storage import open_store
from shardscore.workers.broker import Broker
from shardscore.workers.cluster import firing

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
        ("2027-03-26T12:00Z", "0 30 2 * * *", ["27 01:30", "28 01:00", "29 00:30"]),
        ("2027-10-29T12:00Z", "15 30 2 * * *", ["30 00:30", "31 00:30", "01 01:30"]),
        ("2027-10-30T23:40Z", "15 30 * * * *", ["31 00:30", "31 01:30", "31 02:30"]),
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


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("10,40 30 2 * * *", "2027-03-28T01:00:10Z", ["28 01:00:40", "29 00:30:10"]),
        ("10,40 30 2 * * *", "2027-10-31T00:30:10Z", ["31 00:30:40", "01 01:30:10"]),
        ("*/30 * * * * *", "2027-10-31T00:59:29.5Z", ["31 00:59:30", "31 01:00:00"]),
        ("0 0 31 2 1", "2027-01-01T00:00Z", ["31 23:00:00", "07 23:00:00"]),
        ("1-1/2 0 * * *", "2027-01-01T00:00Z", ["01 23:01:00", "02 23:01:00"]),
    ],
)
def test_the_next_slots_in_paris(cron, after, expected):
    definition = Definition(cron=cron, timezone="Europe/Paris", options={})
    slots = islice(definition.slots_after(datetime.fromisoformat(after)), 2)
    assert [f"{slot:%d %H:%M:%S}" for slot in slots] == expected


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
    assert failed["job_id"] is None
    assert night(nightly, 3)["accuracy"] == 1


def test_the_history_says_when_the_input_had_not_changed(cli):
    nightly = defined()
    runs = [night(nightly, day, wrong) for day, wrong in ((2, 0), (3, None), (4, 0), (5, 1))]
    assert [run["input_unchanged"] for run in runs] == [False, False, True, False]
    assert cli("schedule", "history", "nightly").out.count("The input had not changed.") == 1


def test_options_that_0_1_0_accepted_and_ignored_keep_firing():
    assert night(defined(model="knn", c=[5]), 2)["state"] == "succeeded"


def test_jobs_and_history_carry_the_schedules_name_and_tags(cli):
    run = night(defined(tag=["team=risk"]), 2)
    (job,) = shardscore.list_jobs()
    assert (run["name"], run["tags"]) == (job["name"], job["tags"]) == ("nightly", {"team": "risk"})
    words = ["schedule", "add", "other", "--cron", "@daily"]
    assert "--name" in cli(*words, "--name", "mine", code=2).err
    Path("job.toml").write_text('name = "mine"')
    assert "takes no --name" in cli(*words, "--job-file", "job.toml", code=2).err


def test_a_schedule_named_like_another_job_still_fires():
    schedule.add("latest", cron="@yearly", train="train.csv", test="train.csv", k=1)
    assert shardscore.get_job(schedule.run_now("latest")).status()["name"] is None


@pytest.mark.parametrize("gate", [{}, {"max_drift": 0.1}])
def test_an_unlabelled_run_is_pinned_only_to_watch_for_drift(gate):
    nightly = defined(baseline="pinned", id=None, **gate)

    def unlabelled_night(day, value):
        Path(f"2020-03-0{day}.csv").write_text("x\n" + f"{value}\n" * 100)
        advance.advance(nightly, now := START.replace(day=day))
        shardscore.get_job(fire(nightly)).resume(cluster=False)
        advance.advance(nightly, now)
        return schedule.history("nightly")[-1]

    first, second = unlabelled_night(2, 0), unlabelled_night(3, 9)
    assert (first["state"], first["pinned"]) == ("succeeded", bool(gate))
    if not gate:
        with pytest.raises(InputError, match="no such run"):
            schedule.accept("nightly")
        return
    assert second["gate_passed"] is False
    assert second["drift"] == shardscore.get_job(second["job_id"]).result().report["drift"]
    assert second["drift"]["measures"]["predictions"]["tripped"]
    assert schedule.accept("nightly") == second["job_id"]


def test_gc_keeps_what_a_damaged_schedule_may_need():
    pinned = night(defined(baseline="pinned"), 2)["job_id"]
    Path(".shardscore/schedules/nightly/00000000.json").write_text("")
    shardscore.gc(timedelta(0))
    assert [job["job_id"] for job in shardscore.list_jobs()] == [pinned]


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
    assert cli("schedule", "history", "nightly").out.count("succeeded") == 3
    assert f'href="{runs[3]["job_id"]}.html"' in Path("page/history.html").read_text()
    assert Path(f"page/{runs[3]['job_id']}.html").exists()


def test_the_commands(cli, monkeypatch):
    Path("test.csv").write_text("x,label\n1,a\n8,b\n")
    job = ["--train", "train.csv", "--test", "test.csv", "--k", 1, "--baseline", "pinned"]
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
        ({"cron": "nightly"}, "cron="),
        ({"cron": "0 0 30 2 *"}, "cron="),
        ({"timezone": "Paris"}, "Europe/Paris"),
        ({"k": 3}, "`k` is 3"),
        ({"test": "absent.csv"}, "absent"),
        ({"notify_env": "http://127.0.0.1/secret"}, "name of a variable"),
        ({"name": "../up"}, "cannot name"),
    ],
)
def test_add_validates(change, message):
    with pytest.raises(InputError, match=message):
        schedule.add(**{"name": "a", "cron": "0 2 * * *"} | OPTIONS | change)
    assert schedule.list_all() == []
