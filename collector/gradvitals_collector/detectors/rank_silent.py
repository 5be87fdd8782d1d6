import math
from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.gather import Rank, name_ranks
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import Ending

_WAIT_FOR_PEERS_S = 3.0  # after a crash, to hear whether it follows from a peer's death or from Ctrl-C
_SAME_MOMENT_S = 0.05
_BACKLOG_S = 2.0  # in which a collector that is back reads what was sent before
_MOST_TOLD = 3
_GONE = "went away without a word, as when it is killed or runs out of memory"
_FROZEN = "is connected but sends nothing: it is frozen, has lost its machine, or has died and left a forked child"


class RankSilent:
    """A process ended on an exception, or is no longer heard. It recovers when every rank is heard again.

    One rank's death takes its peers down in another way, so a rank that was gone before any raised comes first, and
    then the rarest fate. A run that ended in the collector's absence may have finished, and is a warning. Only info
    after Ctrl-C and for a stream that never pages. The end of a run that is paging for a NaN opens nothing.
    """

    def check(self, run: RunView, now_s: float) -> Iterator[Finding]:
        ranks = run.ranks.values()
        crashed = [rank for rank in ranks if rank.ending == Ending.CRASHED]
        is_over = run.ending is not None
        is_crash_settled = any(now_s - rank.last_heard_s >= _WAIT_FOR_PEERS_S or is_over for rank in crashed)
        if not (is_crash_settled or any(rank.is_silent for rank in ranks)):
            return
        fates: dict[str, list[Rank]] = {}
        for rank in sorted(crashed, key=lambda rank: rank.last_heard_s):
            fates.setdefault(f"ended on {rank.cause or 'an exception'}", []).append(rank)
        for rank in ranks:
            if not rank.closed and (rank.is_silent or (rank.gone_since_s or now_s) < now_s):
                fates.setdefault(_FROZEN if rank.gone_since_s is None else _GONE, []).append(rank)
        crash_s = min((rank.last_heard_s for rank in crashed), default=-math.inf) + _SAME_MOMENT_S
        if first_gone := [rank for rank in fates.get(_GONE, ()) if (rank.gone_since_s or 0) <= crash_s]:
            fates[_GONE] = first_gone  # the others were stopped because of it
        ordered = sorted(fates.items(), key=lambda pair: (pair[1] is not first_gone, len(pair[1])))
        groups = [(fate, [rank.hello.rank for rank in group]) for fate, group in ordered]
        told = "; ".join(_tell(fate, indices, run) for fate, indices in groups[:_MOST_TOLD])
        is_excused = any(rank.hello.never_pages or rank.ending == Ending.INTERRUPTED for rank in ranks)
        first = groups[0][1]
        severity, advice = Severity.CRITICAL, f"Check {'its' if len(first) == 1 else 'their'} log, and the scheduler's."
        if (
            is_over
            and not crashed
            and all(r.last_heard_s < run.away_until_s + _BACKLOG_S for r in ranks if not r.closed)
        ):
            severity, told = Severity.WARNING, _tell("ended while the collector was away, cleanly or not", first, run)
        yield Finding(
            Kind.RANK_SILENT,
            Severity.INFO if is_excused else severity,
            run.step_number,
            f"{told}. {advice}",
            rank=first[0] if len(first) == 1 else None,
            symptom_of=(Kind.NON_FINITE,),
            is_timed=True,
        )


def _tell(fate: str, indices: list[int], run: RunView) -> str:
    return f"{'each of ' * (len(indices) > 1)}{name_ranks(indices, run.ranks)} {fate}"
