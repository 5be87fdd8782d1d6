from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.gather import Rank, name_ranks
from gradvitals_protocol.incidents import Kind, Severity
from gradvitals_protocol.messages import Ending

_WAIT_FOR_PEERS_S = 3.0  # after a crash, to hear whether it follows from a peer's death or from Ctrl-C
_MOST_TOLD = 3
_GONE = "went away without a word, as when it is killed or runs out of memory"
_FROZEN = "is still connected but sends nothing: it is frozen or suspended, or its machine is lost"


class RankSilent:
    """A process ended on an exception, or is no longer heard. It recovers when every rank is heard again.

    The rarest fate comes first, since one rank's death takes its peers down in another way. Only info after Ctrl-C, in
    interactive use, and for a second optimizer's run. The end of a run that is paging for a NaN opens nothing.
    """

    def check(self, run: RunView, now_s: float) -> Iterator[Finding]:
        ranks = run.ranks.values()
        crashed = [rank for rank in ranks if rank.ending == Ending.CRASHED]
        is_over = all(rank.closed or rank.is_silent for rank in ranks)
        is_crash_settled = any(now_s - rank.last_heard_s >= _WAIT_FOR_PEERS_S or is_over for rank in crashed)
        if not (is_crash_settled or any(rank.is_silent for rank in ranks)):
            return
        fates: dict[str, list[Rank]] = {}
        for rank in sorted(crashed, key=lambda rank: rank.last_heard_s):
            fates.setdefault(f"ended on {rank.cause or 'an exception'}", []).append(rank)
        for rank in ranks:
            if not rank.closed and (rank.is_silent or (rank.gone_since_s or now_s) < now_s):
                fates.setdefault(_FROZEN if rank.gone_since_s is None else _GONE, []).append(rank)
        groups = [(fate, [rank.hello.rank for rank in group]) for fate, group in fates.items()]
        groups.sort(key=lambda pair: len(pair[1]))
        told = "; ".join(_tell(fate, indices, run) for fate, indices in groups[:_MOST_TOLD])
        is_excused = any(rank.hello.never_pages or rank.ending == Ending.INTERRUPTED for rank in ranks)
        first = groups[0][1]
        yield Finding(
            Kind.RANK_SILENT,
            Severity.INFO if is_excused else Severity.CRITICAL,
            run.step_number,
            f"{told}. Check {'its' if len(first) == 1 else 'their'} log, and the scheduler's.",
            rank=first[0] if len(first) == 1 else None,
            symptom_of=(Kind.NON_FINITE,),
            is_timed=True,
        )


def _tell(fate: str, indices: list[int], run: RunView) -> str:
    return f"{'each of ' * (len(indices) > 1)}{name_ranks(indices, run.ranks)} {fate}"
