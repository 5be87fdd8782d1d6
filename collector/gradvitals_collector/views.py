"""What can be asked about a run, by its topic in the API. The page and the commands show the same objects."""

from collections.abc import Callable
from typing import Any

from gradvitals_collector.evidence import evidence_of
from gradvitals_collector.health import count_states, worst_ranks
from gradvitals_collector.report import overview, report
from gradvitals_collector.run import Run
from gradvitals_collector.store import Store

_MOST_NAMED = 10  # of each audit field


def _status(run: Run, store: Store, now_s: float, number: int | None) -> dict[str, Any]:
    """Its size depends on neither the steps, the ranks nor the parameters."""
    audit = run.audit()
    named: dict[str, Any] = {
        name: found[:_MOST_NAMED] if isinstance(found, list) else found for name, found in vars(audit).items()
    }
    return overview(run, now_s) | {
        "audit": type(audit)(**named).to_dict(),
        "audit_counts": audit.finding_counts(),
        "history": run.history.to_list(),
        "layers": run.layers.heat_map(),
        "rank_counts": count_states(run),
        "ranks": worst_ranks(run, now_s),
        "counts": {name: run.counts[name] for name in ("skipped", "dropped", "incomplete", "thin")},
    }


def _evidence(run: Run, store: Store, now_s: float, number: int | None) -> dict[str, Any] | None:
    return next((evidence_of(run, entry, store) for entry in run.log.entries if entry.number == number), None)


# Each takes an incident's number, which only `evidence` reads, and gives None if there is no such thing.
VIEWS: dict[str, Callable[[Run, Store, float, int | None], Any]] = {
    "runs": lambda run, store, now_s, number: report(run, now_s),
    "history": lambda run, store, now_s, number: run.history.to_list(),
    "status": _status,
    "evidence": _evidence,
}
