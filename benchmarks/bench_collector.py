"""The collector under load, on loopback. Name some of `throughput`, `raw`, `crowd` and `months` to run only those."""

import multiprocessing
import sys
import time

import numpy as np
import psutil
import zmq

from gradvitals import Agent
from gradvitals.connection import new_socket
from gradvitals_protocol import messages as m
from gradvitals_protocol.codec import decode, encode
from gradvitals_protocol.keys import new_token
from gradvitals_protocol.limits import CHUNK_BYTES
from harness import against, medians, print_header, print_row, timed
from loadgen import Collector, Fleet, Model

RANKS = 4096
OUTAGE_S = 15


def summaries_per_cpu_second(
    model: Model, runs: int, ranks: int, batch: int, token: str = "", for_s: float = 6
) -> float:
    """As fast as they are merged, with `batch` steps to a frame. The first third warms up."""
    with Collector(token) as collector, Fleet(collector, model, runs, ranks) as fleet:
        marks = []
        for seconds in (for_s / 2, for_s):
            until_s = time.monotonic() + seconds
            while time.monotonic() < until_s:
                for rank in fleet.ranks:
                    for _ in range(batch):
                        rank.publish()
                    rank.exchange()
                fleet.until(lambda: fleet.backlog() <= max(4 * batch, min(200, 600 // ranks // runs), 12 * (runs > 1)))
            fleet.until(lambda: not fleet.backlog())
            marks.append((fleet.ranks[0].step * len(fleet.ranks), collector.cpu_s()))
        assert (collector.metric("steps_total"), collector.metric("incidents_total")) == (runs * fleet.ranks[0].step, 0)
    (first, first_s), (last, last_s) = marks
    return (last - first) / (last_s - first_s)


def throughput() -> None:
    print_header("Summaries of 300 parameters", "load", "steps to a frame", "per collector CPU second")
    plain, sharded, rates = Model(), Model(is_sharded=True), {}
    for title, model, *load in (
        ("1 rank", plain, 1, 1, 50),
        ("8 replicas", plain, 1, 8, 10),
        ("8 replicas", plain, 1, 8, 1),
        ("410 shards", sharded, 1, 410, 1),
        ("4,096 shards", sharded, 1, RANKS, 1),
        ("4,096 replicas", plain, 1, RANKS, 1),
        ("4,096 shards, with a token", sharded, 1, RANKS, 1, new_token()),
        ("100 runs of 1 rank", plain, 100, 1, 1),
    ):
        rates[title] = summaries_per_cpu_second(model, *load)
        print_row(title, load[2], against(rates[title], "", at_least=10_000))
    print_header("Ten times the size", "grown", "time, against 10x")
    print_row("410 to 4,096 ranks", against(10 * rates["410 shards"] / rates["4,096 shards"], "x", at_most=12))
    wide = summaries_per_cpu_second(Model(3000), 1, 1, 5)
    print_row("300 to 3,000 parameters", against(rates["1 rank"] / wide, "x", at_most=12))


def raw() -> None:
    print_header("Raw ingest", "link", "by the clock", "per collector CPU second")
    chunks, values = 64, np.random.default_rng(0).standard_normal(CHUNK_BYTES // 4, np.float32)
    chunk, lengths = encode([m.Chunk(values.tobytes())]), np.full(chunks, len(values)).tobytes()
    layout = m.Layout(list(map(str, range(chunks))), [None] * chunks, [None] * chunks, [m.PLAIN] * chunks)
    for token in ("", new_token()):
        with Collector(token) as collector, zmq.Context() as context:
            with new_socket(context, collector.endpoint, collector.keys) as socket:
                socket.connect(collector.endpoint)
                socket.send(encode([m.Hello("raw", "stream", 0.0, 0, 1, "host", "1", 0), layout]))
                socket.recv()
                began_s, cpu_s, steps, merged = time.monotonic(), collector.cpu_s(), 0, 0
                while time.monotonic() - began_s < 5:
                    steps += 1
                    socket.send(encode([m.Step(steps, m.Facts(steps), bytes(chunks), None, lengths)]))
                    for _ in range(chunks):
                        socket.send(chunk, copy=False)
                    while socket.poll(0):
                        socket.recv()
                while merged < steps:
                    merged = next(decode(socket.recv())).merged
            gigabytes = steps * chunks * CHUNK_BYTES / 1e9
            rates = gigabytes / (time.monotonic() - began_s), gigabytes / (collector.cpu_s() - cpu_s)
            print_row("with a token" if token else "plain", *(against(rate, " GB/s", at_least=1) for rate in rates))


def probe(collector: Collector, results: multiprocessing.Queue, rounds: int) -> None:
    """In a process of its own: scrapes, and times a real agent's NaN from before `publish` until a scrape shows it."""
    scrapes, delays, series, dice = [], [], 0, np.random.default_rng(0)
    with Agent("probe", endpoint=collector.endpoint, token=collector.token) as agent:
        agent.audit(60)
        for turn in range(rounds):
            for step in range(25):
                agent.publish(26 * turn + step, {"w": np.ones(4)})
            time.sleep(dice.uniform(0.05, 0.2))
            began_s = time.monotonic()
            collector.get("/metrics")
            scrapes.append(time.monotonic() - began_s)
            time.sleep(dice.uniform(0, 0.1))
            began_s = time.monotonic()
            agent.publish(26 * turn + 25, {"w": np.full(4, np.nan)})
            while f'kind="non_finite",run="probe",severity="critical"}} {turn + 1}.0' not in (
                text := collector.get("/metrics")
            ):
                time.sleep(0.02)
            delays.append(time.monotonic() - began_s)
            series = max(series, text.count('run="run-'))
    results.put((scrapes, delays, series))


def crowd() -> None:
    for ranks in (RANKS // 8, RANKS):
        _crowd(ranks)


def _crowd(ranks: int) -> None:
    print_header(f"{ranks:,} shards at a step a second, with a token", "figure", "measured")
    with Collector(new_token()) as collector, Fleet(collector, Model(is_sharded=True), 1, ranks) as fleet:
        began_s = time.monotonic()

        def train_until(is_done) -> None:
            def on_time() -> bool:
                while fleet.ranks[0].step < time.monotonic() - began_s:
                    for rank in fleet.ranks:
                        rank.publish()
                return is_done()

            fleet.until(on_time, 300)

        train_until(lambda: fleet.ranks[0].step > 3)
        spawn = multiprocessing.get_context("spawn")
        prober = spawn.Process(target=probe, args=(collector, results := spawn.Queue(), 200))
        prober.start()
        first_s, first_cpu_s = time.monotonic(), collector.cpu_s()
        train_until(lambda: not (results.empty() and prober.is_alive()))
        scrapes, delays, series = results.get(timeout=1)
        prober.join()
        print_row(
            "Collector's CPU", f"{(collector.cpu_s() - first_cpu_s) / (time.monotonic() - first_s):.0%} of a core"
        )
        for title, seconds, most_ms in (("A scrape", scrapes, 50), ("A NaN shows on /metrics", delays, 250)):
            for share in (50, 99):
                print_row(f"{title}, p{share}", against(1000 * np.percentile(seconds, share), " ms", at_most=most_ms))
        print_row("Series of the run", against(series, "", at_most=5000))
        print_row("Peak memory", against(collector.peak_bytes() / 1e9, " GB", at_most=1))

        collector.kill()
        killed_s, connections = time.monotonic(), fleet.connections
        train_until(lambda: time.monotonic() - killed_s > OUTAGE_S)
        collector.start()
        started_s, step = time.monotonic(), fleet.ranks[0].step
        train_until(lambda: min(rank.outbox.merged for rank in fleet.ranks) >= step and fleet.backlog() <= 2)
        print_row(f"Caught up after kill -9 and {OUTAGE_S} s away", f"{time.monotonic() - started_s:.0f} s")
        print_row("New connections for each rank", f"{(fleet.connections - connections) / ranks:.1f}")
        print_row("Peak memory while catching up", against(collector.peak_bytes() / 1e9, " GB", at_most=1))
        fleet.until(lambda: not fleet.backlog())
        run = fleet.ranks[0].run
        wrong = abs(collector.metric("steps_total", run) - fleet.ranks[0].step)
        wrong += collector.metric("incomplete_steps_total", run) + collector.metric("incidents_total", run)
        print_row("Steps lost, repeated or incomplete, and false incidents", against(wrong, "", at_most=0))


def months() -> None:
    print_header("A million steps of 20 parameters, against the first 100,000", "figure", "at 100,000", "ratio")
    dice = np.random.default_rng(0)
    steps = [{f"layer{i}.weight": dice.standard_normal((16, 16)) for i in range(20)} for _ in range(61)]
    with Collector() as collector, Agent("months", endpoint=collector.endpoint) as agent:
        began_s, marks = time.monotonic(), []
        for step in range(1, 1_000_001):
            agent.publish(step, steps[step % len(steps)], loss=1 + 100 / (20 + step), batch=step)
            if step % 2000 == 0:  # the loop is quicker than the collector
                agent.audit(60)
            if step in (100_000, 1_000_000):
                memory = (process.memory_info().rss / 1e6 for process in (psutil.Process(), collector.process))
                figures = time.monotonic() - began_s, *memory, collector.metric("store_size_bytes") / 1e6
                page_s = medians({"page": timed(lambda: collector.get("/api/status/months"))}, 9)["page"]
                marks.append((*figures, 1000 * page_s))
        assert (collector.metric("steps_total"), collector.metric("incidents_total")) == (1_000_000, 0)
    rows = (
        ("Time", " s", 12),
        ("Agent's memory", " MB", 1.1),
        ("Collector's memory", " MB", 1.1),
        ("Store", " MB", 1.5),
        ("The status page's data", " ms", 2),
    )
    for (title, unit, most), first, last in zip(rows, *marks, strict=True):
        print_row(title, against(first, unit), against(last / first, "x", at_most=most))


if __name__ == "__main__":
    for part in (months, throughput, raw, crowd):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
