"""A sender may start long after it was made: a first run compiles the kernels, and a worker waits until it trains."""

import fcntl
import shutil
import time
from pathlib import Path

from gradvitals import embedded, sender
from gradvitals.link import Link
from gradvitals.outbox import Outbox
from gradvitals_protocol.messages import Hello
from processes import eventually, free_port


def complaints_after_one_unanswered_greeting(caplog, endpoint, collector=None):
    link = Link(Hello("run", "stream", 0.0, 0, 1, "host", "1", 0), Outbox(2**16), time.monotonic() - 3600)
    thread = sender.Sender(link, endpoint, None, collector)
    thread.start()
    try:
        eventually(lambda: link.is_unanswered)
        time.sleep(0.3)  # a few of the sender's ticks
    finally:
        thread.stop()
    return caplog.text.count("no answer from the collector")


def test_the_time_before_the_sender_starts_is_not_silence(caplog, monkeypatch):
    monkeypatch.setattr(sender, "_SILENCE_TO_REPORT_S", 600)
    assert complaints_after_one_unanswered_greeting(caplog, f"tcp://127.0.0.1:{free_port()}") == 0


def test_silence_after_it_starts_is_reported_once(caplog, monkeypatch):
    monkeypatch.setattr(sender, "_SILENCE_TO_REPORT_S", 0)
    assert complaints_after_one_unanswered_greeting(caplog, f"tcp://127.0.0.1:{free_port()}") == 1


def test_a_collector_that_another_rank_is_starting_is_given_its_time(caplog, monkeypatch, run):
    monkeypatch.setattr(sender, "_SILENCE_TO_REPORT_S", 0)
    monkeypatch.setattr(embedded, "_LONGEST_START_S", 0)  # as if it had been made long ago
    collector = embedded.EmbeddedCollector(run, None)
    monkeypatch.setattr(embedded, "_LONGEST_START_S", 600)
    (folder := Path(collector.endpoint.removeprefix("ipc://")).parent).mkdir()
    try:
        with (folder / "owner.lock").open("w") as of_the_other_rank:
            fcntl.flock(of_the_other_rank, fcntl.LOCK_EX)
            assert complaints_after_one_unanswered_greeting(caplog, collector.endpoint, collector) == 0
    finally:
        shutil.rmtree(folder)
