"""What conditions add to an ablation's table: their levels, the summaries over them, and the FLOPs to match."""

import math
from collections.abc import Mapping
from typing import Any

from ablate.analysis.arms import ArmResult, reference_words
from ablate.analysis.conditions import Namer, ordered_keys, size_key
from ablate.analysis.equal_score import matches
from ablate.analysis.stats.advice import advice_text
from ablate.analysis.stats.intervals import Comparison
from ablate.analysis.stats.verdicts import trouble
from ablate.analysis.summaries import CHANGES_SIGN, Summary
from ablate.formatting import MISSING
from ablate.report.tables.table import Table
from ablate.store.records import Manifest

ALL = "all"
TREND_MEANINGS = {
    "grows": "the gap moves away from zero",
    "shrinks": "it moves toward zero",
    "rises": "it goes up, and its own sign is not shown",
    "falls": "it goes down, and its own sign is not shown",
    "steady": "its change is within the margin",
    CHANGES_SIGN: "the arm is better at one level and worse at another, all else being equal",
}


def heading(prefix: str, words: str) -> str:
    """As in `Difference`, or `Test difference`."""
    return f"{prefix} {words}" if prefix else words[0].upper() + words[1:]


def add_arm_names(table: Table, namer: Namer, results: list[ArmResult]) -> None:
    table.add_column("Arm", [namer.variant(result.arm) for result in results], numeric=False)
    for key, name in namer.keys.items():
        table.add_column(name, [namer.level(result.arm, key) for result in results], numeric=False)
    table.naming = len(table.columns)


def _comparison_values(name: str, comparison: Comparison) -> dict[str, Any]:
    return {
        f"{name}_{field}": getattr(comparison, field) for field in ("difference", "low", "high", "p_holm", "verdict")
    }


def add_summary_values(table: Table, namer: Namer, results: list[ArmResult], prefix: str = "") -> None:
    """Each row has those of its named arm."""
    for row, result in zip(table.values, results, strict=True):
        if summary := result.summary:
            row |= _comparison_values(f"{prefix}pooled", summary.mean)
            for key, trend in summary.trends.items():
                row |= _comparison_values(f"{prefix}trend_{namer.keys[key]}", trend)


def add_flops_to_match(table: Table, manifest: Manifest, results: list[ArmResult], prefix: str = "") -> None:
    if not (found := matches(manifest, results)):
        return
    own, column = [found.get(result.arm.name) for result in results], heading(prefix, "FLOPs to match")
    table.add_column(column, [match.text if match else MISSING for match in own])
    name = column.lower().replace(" ", "_")
    for row, match in zip(table.values, own, strict=True):
        figures = (match.flops, match.low, match.high) if match else (math.nan,) * 3
        row |= zip((name, f"{name}_low", f"{name}_high"), figures, strict=True)
    table.add_note(
        f"{column} is what {reference_words(results)} needs for the arm's score, interpolated over "
        f"{Namer(manifest).keys[size_key(manifest) or '']} in log FLOPs, and never beyond the sizes tried",
        column=column,
    )


def _summaries(results: list[ArmResult]) -> dict[str, Summary]:
    return {result.arm.variant: result.summary for result in results if result.arm.variant and result.summary}


def _note_summaries(table: Table, manifest: Manifest, compared: Mapping[str, list[ArmResult]]) -> None:
    words = {t.verdict for each in compared.values() for s in _summaries(each).values() for t in s.trends.values()}
    text = f"A row of {ALL} is the mean difference over conditions."
    if words:
        text += " A row with → is the change in the difference from the first level to the last, by a straight line."
    meanings = [f"{word}: {meaning}" for word, meaning in TREND_MEANINGS.items() if word in words]
    differences, verdicts = (tuple(heading(prefix, word) for prefix in compared) for word in ("difference", "verdict"))
    table.add_note(f"{text} They share one correction with the rows above.", column=differences + verdicts)
    if meanings:
        table.add_note("; ".join(meanings).capitalize(), column=verdicts)
    for prefix, results in compared.items():
        lacking = {result.arm.name for result in results if trouble(result.sample)}
        troubled = {r.arm.variant for r in results if r.arm.name in lacking or r.arm.against in lacking}
        for variant, summary in _summaries(results).items():
            who = f"{f'On {prefix.lower()}, ' if prefix else ''}{variant} over all conditions"
            note = "" if variant in troubled else summary.mean.note  # each arm's own note tells of its trouble
            if text := "; ".join(filter(None, [note, summary.exceptions])):
                table.add_note(f"{who}: {text}", column=heading(prefix, "verdict"))
            if advice := advice_text(summary.mean, manifest.data.group):
                table.add_note(advice=f"{who}: {advice}")


def add_summary_rows(table: Table, manifest: Manifest, compared: Mapping[str, list[ArmResult]]) -> None:
    """Below the arms, once all columns are there. `compared` has the results under each prefix of a heading."""
    found, namer = {prefix: _summaries(results) for prefix, results in compared.items()}, Namer(manifest)
    if not found[""]:
        return
    spans = {
        key: f"{namer.levels[key][order[0]]} → {namer.levels[key][order[-1]]}"
        for key, order in ordered_keys(manifest).items()
    }
    for variant in found[""]:
        for along in (None, *spans):
            cells = {"Arm": variant} | {name: spans[key] if key == along else ALL for key, name in namer.keys.items()}
            for prefix, summaries in found.items():
                comparison = summaries[variant].trends[along] if along else summaries[variant].mean
                cells[heading(prefix, "difference")] = comparison.gap_text
                cells[heading(prefix, "verdict")] = comparison.verdict
            table.add_row(cells)
    _note_summaries(table, manifest, compared)
