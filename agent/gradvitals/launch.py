"""What the launcher says about this process: its rank, and a run name that its peers will choose too."""

import hashlib
import os
import secrets
import sys
import time
from collections import Counter
from pathlib import Path

from gradvitals_protocol.text import printable

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # set under srun only, unlike SLURM_NTASKS
)
_names_given: Counter[tuple[str, int]] = Counter()


def rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    for names in _RANK_VARIABLES:
        if all(os.environ.get(name) for name in names):
            return _whole_number(names[0]), _whole_number(names[1])
    return 0, 1


def ranks_on_this_machine(world_size: int) -> str | None:
    """How many, in a word, if the launcher says that others run elsewhere."""
    for here, total in (("LOCAL_WORLD_SIZE", "WORLD_SIZE"), ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")):
        if os.environ.get(here) and os.environ.get(total) == str(world_size):
            return os.environ[here] if _whole_number(here) < world_size else None
    return "some" if world_size > 1 and os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1" else None


def _whole_number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise ValueError(f"{name} must be a whole number, got {os.environ[name]!r}") from None


def default_run_name(rank: int, world_size: int) -> str:
    script = printable(Path(sys.argv[0]).stem if sys.argv else "").lstrip("-")[:40] or "python"
    if world_size == 1:
        return f"{script}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    name = f"{script}-{hashlib.sha256(os.fsencode(_launch_marks())).hexdigest()[:8]}"
    _names_given[name, rank] += 1  # a sweep makes several runs in one launch
    return name if _names_given[name, rank] == 1 else f"{name}-{_names_given[name, rank]}"


def _launch_marks() -> str:
    """What the ranks of one launch have in common, and other launches do not."""
    names = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
    marks = [os.environ.get(name, "") for name in names]
    if "TORCHELASTIC_RUN_ID" in os.environ:  # its port may change at an elastic restart
        one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
        marks.append(str(os.getppid()) if one_machine else os.environ.get("MASTER_ADDR", ""))
    else:
        marks += os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    return "/".join(marks) if any(marks) else str(os.getpgrp())
