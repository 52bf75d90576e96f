"""How far a run has got: whether it is alive, what is training, and the time left."""

from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

from ablate.analysis.conditions import manifests_by_dataset
from ablate.analysis.results import model_ids
from ablate.analysis.trials import in_study, unjoined
from ablate.formatting import counted, duration, listed, percent
from ablate.store.folder import Snapshot
from ablate.store.heartbeat import Heartbeat
from ablate.store.records import Phase, Status, TrialRecord
from ablate.store.watching import RunState

STATUS_ORDER: tuple[Status, ...] = ("complete", "running", "paused", "stopped", "diverged", "failed")
PURPOSES = {"main": "", "tune": "tuning", "confirm": "confirmation"}
CARRY_ON = "The same command carries on."


@dataclass(frozen=True)
class RunningTrial:
    name: str
    purpose: str
    model: int | None  # the card that shows it
    epoch: str
    score: str
    curve: list[tuple[float, float]]  # within a unit square: the share of its epochs, and its score


@dataclass(frozen=True)
class RunProgress:
    state: str
    text: str
    share: float | None = None
    training: list[RunningTrial] = field(default_factory=list)
    ray_dashboard: str | None = None
    load: str = ""  # how busy the devices are


def status_word(status: str, alive: bool) -> str:
    """A record still says `running` after its launch has died."""
    return "interrupted" if status == "running" and not alive else status


def tally(snapshot: Snapshot, alive: bool) -> str:
    counts = Counter(record.status for record in unjoined(in_study(snapshot)))
    words = (f"{counts[status]:,} {status_word(status, alive)}" for status in STATUS_ORDER if counts[status])
    return ", ".join(words) or "no trials yet"


def summary(snapshot: Snapshot, alive: bool) -> str:
    manifest = snapshot.manifest
    what = "Search" if manifest.kind == "search" else f"Ablation of {counted(len(manifest.arms), 'arm')}"
    spent = duration(sum(record.seconds for record in snapshot.records))
    seen = ", trained on its validation images too" if manifest.trained_on_val else ""
    sources = listed(dict.fromkeys(part.data.source for part in manifests_by_dataset(manifest).values()), 4)
    return f"{what} on {sources}{seen} · {tally(snapshot, alive)} · {spent} of training"


def _training(snapshot: Snapshot, records: list[TrialRecord]) -> list[RunningTrial]:
    """Their curves share one scale."""
    metric, ids = snapshot.manifest.metric, model_ids(snapshot)
    curves = [{e.epoch: e.scores[metric] for e in record.curve if metric in e.scores} for record in records]
    scores = [score for curve in curves for score in curve.values()]
    low, high = min(scores, default=0) - 0.01, max(scores, default=1) + 0.01
    return [
        RunningTrial(
            record.name,
            ", ".join(filter(None, [PURPOSES[record.phase], record.arm, record.arm and f"seed {record.seed}"])),
            ids.get(record.trial),
            f"epoch {min(len(record.curve) + 1, record.train['epochs'])} of {record.train['epochs']}",
            percent(curve[max(curve)]) if curve else "",
            [(epoch / record.train["epochs"], (score - low) / (high - low)) for epoch, score in curve.items()],
        )
        for record, curve in zip(records, curves, strict=True)
    ]


def _load(snapshot: Snapshot, beat: Heartbeat) -> str:
    """In trials, since nothing here measures the device itself."""
    if not beat.slots or not snapshot.manifest.launches:
        return ""
    text = (
        f"{len(beat.training)} of {counted(beat.slots, 'slot')} in training on {snapshot.manifest.launches[-1].device}"
    )
    return (
        f"{text}." if beat.slots_used is None else f"{text}; {percent(beat.slots_used, 0)} on average in this launch."
    )


def progress_of(reading: RunState) -> RunProgress | None:
    """None for a run whose last launch finished."""
    snapshot, beat = reading.snapshot, reading.heartbeat
    running = [r for phase in get_args(Phase) for r in unjoined(in_study(snapshot, phase)) if r.status == "running"]
    if not beat:
        return (
            RunProgress("Interrupted", f"{counted(len(running), 'trial')} unfinished. {CARRY_ON}") if running else None
        )
    if not reading.alive:
        return RunProgress(beat.stopped or "Interrupted", f"{beat.count}. {CARRY_ON}", beat.share)
    training = _training(snapshot, [record for record in running if record.trial in beat.training])
    link = beat.ray_dashboard
    link = link if not link or link.startswith(("http://", "https://")) else f"http://{link}"
    return RunProgress("Running", f"{beat.text}.", beat.share, training, link, _load(snapshot, beat))
