"""Many ranks in one process, each with the agent's own outbox and link and a socket of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import zmq

from gradvitals.connection import new_socket
from gradvitals.link import Link
from gradvitals.log import logger
from gradvitals.lookout import Suspicion
from gradvitals.outbox import Entry, Outbox
from gradvitals.reading import Reading
from gradvitals_kernels import Summaries, summarize
from gradvitals_kernels.formats import NANS
from gradvitals_protocol import messages as m
from gradvitals_protocol.keys import Keys

_VARIANTS = 64
logger.setLevel("CRITICAL")


class Collector:
    """`gradvitals collect` on loopback, with its store in a temporary folder."""

    def __init__(self, token: str = "") -> None:
        self.keys, self.token = Keys.of(token), token
        self._folder = tempfile.TemporaryDirectory()
        self.state = Path(self._folder.name)
        self.endpoint, self.url = "tcp://127.0.0.1:0", "http://127.0.0.1:0"
        self.start()

    def start(self) -> None:
        (address := self.state / "address.json").unlink(missing_ok=True)
        options = "--listen", self.endpoint, "--http", self.url.removeprefix("http://"), "--state", self.state
        command = sys.executable, "-m", "gradvitals_collector", "collect", *options
        with (self.state / "log").open("a") as log:
            self.process = psutil.Popen(command, stderr=log, env=os.environ | {"GRADVITALS_TOKEN": self.token})
        while not address.exists():
            if self.process.poll() is not None:
                raise subprocess.SubprocessError((self.state / "log").read_text())
            time.sleep(0.02)
        found = json.loads(address.read_text())
        self.endpoint, self.url = found["endpoint"], found["url"]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def get(self, path: str) -> str:
        headers = {"Authorization": f"Bearer {self.keys.read_credential}"} if self.keys else {}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url + path, headers=headers), timeout=60) as response:
            return response.read().decode()

    def metric(self, name: str, run: str = "") -> float:
        """Summed over its series."""
        lines = [line for line in self.get("/metrics").splitlines() if run in line]
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"gradvitals_{name}"))

    def __getstate__(self) -> dict:
        """Another process may only ask it things."""
        return {name: getattr(self, name) for name in ("endpoint", "url", "token", "keys")}

    def __enter__(self) -> "Collector":
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        log = (self.state / "log").read_text()
        self._folder.cleanup()
        if "Traceback" in log:
            raise RuntimeError(log)


class Model:
    """What `attach` sends for a healthy model: a sample at every tenth step, and evidence from one rank of several."""

    def __init__(self, parameters: int = 300, *, is_sharded: bool = False) -> None:
        self._dice, self._is_sharded = np.random.default_rng(0), is_sharded
        kinds = [(f"model.layers.{i // 12}.block.{i % 12 // 2}", ("weight", "bias")[i % 2]) for i in range(parameters)]
        modules = [module for module, _ in kinds[::2]]
        outline = m.Outline(modules, [None] * len(modules), [i // 2 for i in range(parameters)])
        shapes = ["[768, 768]" if kind == "weight" else "[768]" for _, kind in kinds]
        self._layout = m.Layout(
            [".".join(pair) for pair in kinds], shapes, ["float32"] * parameters, [], True, "m", outline
        )
        tables = [summarize(list(self._dice.normal(0, 1e-3, (parameters, 64)))) for _ in range(_VARIANTS)]
        self._readings = [Reading(bytes(parameters), table) for table in tables]
        bad = tables[0].table.copy()
        bad[parameters // 2, NANS] = 1
        self._bad = Reading(bytes(parameters), Summaries(bad))
        figures = np.tile([4096, 1, 5, 0, np.nan, np.nan, 0], (len(modules), 1)).tobytes()
        updated = list(range(min(32, parameters)))
        self._sample = m.Sample(
            list(range(len(modules))), figures, None, updated, [1e-3] * len(updated), [1.0] * len(updated)
        )
        self._turns = [list(range(turn, parameters * (not is_sharded), 8)) for turn in range(8)]
        self._weights = [tables[0].table[turn].tobytes() for turn in self._turns]
        self._losses = self._dice.normal(0, 0.02, 4099).tolist()

    def layout(self, rank: int, world_size: int) -> m.Layout:
        place = m.Placement(rank, world_size, rank) if self._is_sharded else m.Placement(group=0)
        return replace(self._layout, placements=[place if world_size > 1 else m.PLAIN] * len(self._layout.names))

    def entry(self, layout: m.Layout, step: int, world_size: int, *, is_bad: bool = False) -> Entry:
        loss = 2 + 8 / (1 + step / 50) + self._losses[step % len(self._losses)]
        facts = m.Facts(step, loss, forward_finite=True, learning_rate=1e-3, time_s=time.time())
        evidence = m.Evidence([0.1], 0, self._turns[step % 8], self._weights[step % 8]) if world_size > 1 else None
        reading = self._bad if is_bad else self._readings[step * 37 % _VARIANTS]
        suspicion = Suspicion.NON_FINITE if is_bad else Suspicion.NONE
        return Entry(layout, facts, reading, evidence, None if step % 10 else self._sample, suspicion)


class Rank:
    def __init__(self, fleet: "Fleet", run: str, rank: int, world_size: int) -> None:
        self._fleet, self.run, self.world_size, self.step = fleet, run, world_size, 0
        self.layout, self.outbox = fleet.model.layout(rank, world_size), Outbox(2**26)
        hello = m.Hello(run, os.urandom(16).hex(), time.time(), rank, world_size, f"node-{rank // 8}", "1", 0)
        self.link, self._unsent = Link(hello, self.outbox, time.monotonic()), None
        self._socket = fleet.connect()

    def publish(self, *, is_bad: bool = False) -> None:
        entry = self._fleet.model.entry(self.layout, self.step, self.world_size, is_bad=is_bad)
        self.outbox.put(entry)
        self.link.urgent = entry if is_bad else self.link.urgent
        self.step += 1

    def exchange(self) -> None:
        link, now_s = self.link, time.monotonic()
        with suppress(zmq.Again):
            while True:
                link.receive(self._socket.recv(1), now_s)
        if link.needs_new_connection(now_s):
            self._socket.close()
            link.begin_connection()
            self._socket, self._unsent = self._fleet.connect(), None
        with suppress(zmq.Again):
            while frame := self._unsent or link.next_frame(now_s):
                self._unsent = frame
                self._socket.send(frame, 1, copy=False)
                self._unsent = None


class Fleet:
    def __init__(self, collector: Collector, model: Model, runs: int, world_size: int) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.model, self.connections, self._collector = model, 0, collector
        self._context = zmq.Context()
        self._context.max_sockets = 2 * runs * world_size + 16
        names = [f"run-{os.urandom(4).hex()}" for _ in range(runs)]
        self.ranks = [Rank(self, name, rank, world_size) for name in names for rank in range(world_size)]

    def connect(self) -> zmq.Socket:
        self.connections += 1
        socket = new_socket(self._context, self._collector.endpoint, self._collector.keys)
        socket.connect(self._collector.endpoint)
        return socket

    def exchange(self) -> None:
        for rank in self.ranks:
            rank.exchange()

    def backlog(self) -> int:
        """The most steps that any rank has yet to see merged."""
        return max(rank.outbox.last_sequence - rank.outbox.merged for rank in self.ranks)

    def until(self, is_done, timeout_s: float = 120) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not is_done():
            if time.monotonic() > deadline_s:
                raise TimeoutError("the collector did not get there")
            self.exchange()
            time.sleep(0.002)

    def __enter__(self) -> "Fleet":
        self.until(lambda: all(rank.link.welcomed for rank in self.ranks))
        return self

    def __exit__(self, *error: object) -> None:
        self._context.destroy(linger=0)
