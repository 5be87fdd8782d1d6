from collections.abc import Iterator

from gradvitals_collector.detectors.base import Finding, RunView
from gradvitals_collector.gather import name_ranks
from gradvitals_protocol.incidents import Kind, Severity

_WARNING_PAUSES, _CRITICAL_PAUSES = 2, 3
_MOST_TOLD = 3


class RunStalled:
    """The processes are heard, but none takes a step or runs a module, as it would in an evaluation.

    A warning after 10 minutes and twice the run's longest pause, and critical after 30 minutes and three times. It
    stays a warning before the first step, and when only the lowest rank is left, as for an upload. The idle time is
    the agents' own, so an absent collector adds none. It recovers with the next step.
    """

    def check(self, run: RunView, now_s: float) -> Iterator[Finding]:
        live = [rank for rank in run.ranks.values() if not (rank.closed or rank.is_silent)]
        config, idle_s = run.config.run_stalled, min((rank.idle_s for rank in live), default=0)
        is_grave = idle_s > max(config.critical_seconds, _CRITICAL_PAUSES * run.longest_pause_s)
        if not (is_grave or idle_s > max(config.seconds, _WARNING_PAUSES * run.longest_pause_s)):
            return
        if any(rank.hello.never_pages for rank in live):
            return
        has_begun = any(rank.received for rank in run.ranks.values())
        is_wrapping_up = len(live) == 1 < len(run.ranks) and live[0].hello.rank == min(run.ranks)
        places: dict[str, list[int]] = {}
        for rank in run.ranks.values():
            if rank.closed or (rank.place and not rank.is_silent):
                places.setdefault("finished" if rank.closed else f"in {rank.place}", []).append(rank.hello.rank)
        groups = sorted(places.items(), key=lambda pair: len(pair[1]))
        told = "; ".join(f"{name_ranks(sorted(ranks), run.ranks)}: {place}" for place, ranks in groups[:_MOST_TOLD])
        pace = f"its longest pause was {_in_words(run.longest_pause_s)}" if has_begun else "it has not begun"
        text = f"the run is alive but has done nothing for {_in_words(idle_s)}; {pace}." + (
            f" Now {told}." * bool(told)
        )
        is_singled_out = bool(groups) and len(groups[0][1]) == 1 and all(len(ranks) > 1 for _, ranks in groups[1:])
        yield Finding(
            Kind.RUN_STALLED,
            Severity.CRITICAL if is_grave and has_begun and not is_wrapping_up else Severity.WARNING,
            run.step_number,
            text,
            rank=groups[0][1][0] if is_singled_out else None,
            symptom_of=(Kind.RANK_SILENT, Kind.NON_FINITE),
            family=Kind.RUN_STALLED,
            is_timed=True,
        )


def _in_words(seconds: float) -> str:
    return f"{seconds / 60:,.0f} minutes" if seconds >= 120 else f"{seconds:.3g} s"
