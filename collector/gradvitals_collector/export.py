"""Saves a run's recording."""

import os
import re
import shutil
import sys
import tempfile

import click

from gradvitals_collector.sources import Search, SourceError


def save_recording(run: str, search: Search, output: str | None) -> str:
    """Returns a line for the user. Nothing is written unless the whole recording can be read."""
    if output is None:
        output = re.sub(r"[^\w.-]+", "_", run).lstrip(".-")[:60] + ".jsonl" if sys.stdout.isatty() else "-"
        if output != "-" and os.path.lexists(output):
            raise SourceError(f"{output} exists; name it with -o to replace it")
    source = search.holder_of(run)
    try:
        with tempfile.TemporaryFile("w+") as draft:
            draft.writelines(source.recording(run))
            draft.seek(0)
            with click.open_file(output, "w") as file:
                shutil.copyfileobj(draft, file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SourceError(f"cannot write {output}: {error.strerror or error}") from None
    return f"wrote the recording of {run} from {source.place}" + f" to {output}" * (output != "-")
