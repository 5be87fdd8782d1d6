"""Writes the files of a new format version: `PYTHONPATH=tests/support python tests/collector/stored/make.py`."""

import gzip
import tempfile
from contextlib import nullcontext
from pathlib import Path

import story
from gradvitals_collector.recording import VERSION, recording_of
from gradvitals_collector.report import to_json
from gradvitals_collector.store import MIGRATIONS
from wire import new_hub, pair


def write_if_new(name, data):
    if not (path := Path(__file__).parent / name).exists():
        path.write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)


with tempfile.TemporaryDirectory() as folder:
    hub = new_hub(path=Path(folder, "state.db"))
    story.tell(peers := pair(hub, sharded=["shard.weight"]), range(305))
    hub.keeper.flush(0.0)
    recording = "".join(recording_of(peers[0].run, hub.keeper.store, 0.0, nullcontext()))
    hub.keeper.store.close()
    write_if_new(f"format-{len(MIGRATIONS)}.db.gz", Path(folder, "state.db").read_bytes())
    write_if_new(f"format-{len(MIGRATIONS)}.json", to_json(peers[0].report()).encode() + b"\n")
    write_if_new(f"recording-{VERSION}.jsonl.gz", recording.encode())
