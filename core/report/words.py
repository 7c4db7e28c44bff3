"""Words a run's outcome for the terminal, the report, Prefect and notifications."""

from __future__ import annotations

from gpuflow.core.result import RunResult, Verdict


def headline(result: RunResult) -> str:
    verdict, model = result.verdict, f"{result.name}@{result.version}"
    if result.status == "skipped":
        return f"Skipped: the data, code and settings are those of {result.same_as}."
    if verdict is None or result.status not in ("completed", "rejected"):
        return f"The {'rehearsal' if result.rehearsal else 'run'} is {result.status}."
    stays = (
        f"Version {verdict.champion} stays champion" if verdict.champion else "There is none yet"
    )
    if result.version is None:
        return f"No model: nothing can become the champion. {stays}."
    if verdict.held in ("drift", "incomparable"):
        why = "its data is in doubt" if verdict.held == "drift" else "it cannot be compared"
        return (
            f"Held: {model} waits for a person, as {why}. {stays}. If all is well, "
            f"`gpuflow promote {model}` makes it the champion."
        )
    if verdict.held:
        why = (
            f"version {verdict.champion} is pinned"
            if verdict.held == "pin"
            else "it awaits approval"
        )
        return (
            f"Held: {model} has passed, but {why}. `gpuflow promote {model}` makes it the champion."
        )
    if verdict.passed:
        before = f", in place of version {verdict.champion}" if verdict.champion else ""
        return f"Promoted: {model} is the champion{before}."
    return f"Rejected: {model} is kept, and is not the champion. {stays}."


def failed_checks(result: RunResult) -> list[str]:
    checks = result.verdict.checks if result.verdict else []
    return [check.text for check in checks if not check.passed]


def in_full(result: RunResult) -> str:
    """Return the headline, with a line for each doubt, check and warning. Failures come first."""
    if (verdict := result.verdict) is None:
        return headline(result)
    doubts = [f"Doubt: {text}" for text in verdict.doubts]
    passed = [f"Passed: {check.text}" for check in verdict.checks if check.passed]
    warnings = [f"Warning: {text}" for text in verdict.warnings]
    return "\n  ".join([headline(result), *doubts, *failed_checks(result), *passed, *warnings])


def metric_label(result: RunResult, name: str) -> str:
    """Return the metric's name, with the kind of average where it is one over the classes."""
    is_ranking = name in ("auc", "average_precision") and len(result.per_class) > 2
    is_average = result.per_class and (name in ("precision", "recall", "f1") or is_ranking)
    return f"macro {name}" if is_average else name


def scores_line(result: RunResult) -> str:
    """Return the scores in a line, followed by those of the rarest class if that is rare."""
    scores = (f"{metric_label(result, name)} {value:.4g}" for name, value in result.metrics.items())
    line, seen = ", ".join(scores), [each for each in result.per_class if each.samples]
    rarest = min(seen, key=lambda each: each.samples, default=None)
    total = sum(each.samples for each in seen)
    if rarest is None or rarest.samples > total / len(seen) / 2:
        return line
    return (
        f"{line}. For {rarest.name} alone, {rarest.samples / total:.1%} of the held-out samples: "
        f"precision {rarest.precision:.4g}, recall {rarest.recall:.4g}, f1 {rarest.f1:.4g}"
    )


def basis(verdict: Verdict) -> str:
    if verdict.same_data:
        return "Both models were scored on the same held-out data."
    return "The champion's scores are the metrics that its own run recorded, maybe on other data."


def score_rows(result: RunResult) -> list[tuple[str, float | None, float | None]]:
    """Return each metric, with this run's value and the champion's."""
    champions = result.verdict.champion_metrics if result.verdict else {}
    names = result.metrics | champions
    return [(name, result.metrics.get(name), champions.get(name)) for name in names]
