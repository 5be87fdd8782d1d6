from collections.abc import Iterator

import numpy as np

from gradvitals_collector.alignment import compare_replicas, has_non_finite
from gradvitals_collector.detectors.base import Finding, RunView, common_place
from gradvitals_collector.gather import name_ranks
from gradvitals_collector.merge import MergedStep
from gradvitals_kernels.formats import MEAN, NORM, Integers, Table
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.text import counted

_ADVICE = {
    ("gradient", True): (
        "They are not being synchronised: check for a call of `.module`, or an edit on some ranks only."
    ),
    ("gradient", False): "If they are split on purpose, pass `sharded=`; if not, check the all-reduce.",
    ("weight", True): "They have drifted: check that every rank starts, clips and updates alike.",
    ("weight", False): "If they are split on purpose, pass `sharded=`; if not, check that every rank updates alike.",
}


class ReplicaMismatch:
    """Replicas differ, in their gradients or in the weights whose turn it is to be compared. No warm-up.

    Critical where DDP or a placement declares them replicas, and otherwise a warning. What has a NaN, or two shapes,
    belongs to another incident.
    """

    def check(self, step: MergedStep, run: RunView) -> Iterator[Finding]:
        if len(step.parts) == 1 or step.is_non_finite or run.is_paging(Kind.NON_FINITE):
            return
        aligned = step.alignment
        findings = []
        if np.count_nonzero(step.disputed) and not step.facts.skipped:
            rows = np.flatnonzero(step.disputed[aligned.name] & (step.row_states >= 0))
            findings += _compare("gradient", rows, step.rows[rows], step, run)
        if weighed := [(aligned.first_row[rank], *part.weights) for rank, part in step.parts.items() if part.weights]:
            firsts, positions, tables = zip(*weighed, strict=True)
            rows = np.concatenate(positions) + np.array(firsts).repeat(list(map(len, positions)))
            findings += _compare("weight", rows, np.concatenate(tables), step, run)
        yield from sorted(findings, key=lambda finding: finding.severity != Severity.CRITICAL)[:1]


def _compare(what: str, rows: Integers, table: Table, step: MergedStep, run: RunView) -> list[Finding]:
    aligned = step.alignment
    if not np.count_nonzero(compare_replicas(table, aligned.piece[rows], len(aligned.name_of_piece))[1]):
        return []
    comparable = ~aligned.has_conflicting_forms[aligned.name[rows]]
    for declared, sets in ((True, aligned.promise[rows]), (False, aligned.piece[rows])):
        differing = np.flatnonzero(compare_replicas(table, sets, len(aligned.name))[1] & comparable)
        if not len(differing):
            continue
        names = [step.names[i] for i in np.unique(aligned.name[rows[differing]])]
        first = differing[aligned.name[rows[differing]].argmin()]
        replicas = np.flatnonzero(sets == sets[first])
        usual, odd = _usual_and_odd(table[replicas])
        ranks = aligned.ranks_of(rows[replicas]).tolist()
        sides = " and ".join(
            f"{_figures(table[replicas[i]])} on {name_ranks([ranks[i]], run.ranks)}" for i in (usual, odd[0])
        )
        text = (
            f"the {what}s of {counted(len(names), 'replicated parameter')} differ between ranks. {names[0]} has "
            f"{sides}. {_ADVICE[what, declared]}"
        )
        severity = Severity.CRITICAL if declared else Severity.WARNING
        rank = ranks[odd[0]] if len(odd) == 1 and len(ranks) > 2 else None  # of two, either may be the wrong one
        return [Finding(Kind.REPLICA_MISMATCH, severity, step.facts.step, text, common_place(names), rank)]
    return []


def _usual_and_odd(table: Table) -> tuple[int, Integers]:
    """A replica that most agree with, if most agree, and those that differ from it."""
    candidates = []
    for i in (0, 1, len(table) - 1):
        pairs = np.stack([np.broadcast_to(table[i], table.shape), table], axis=1).reshape(-1, table.shape[1])
        differing = compare_replicas(pairs, np.arange(len(pairs)) // 2, len(table))[1]
        candidates.append((i, np.flatnonzero(differing.reshape(-1, 2).any(axis=1))))
    return min(candidates, key=lambda pair: len(pair[1]) or len(table))


def _figures(row: Table) -> str:
    return "non-finite values" if has_non_finite(row[None])[0] else f"norm {row[NORM]:.8g}, mean {row[MEAN]:.8g}"
