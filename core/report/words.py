"""The wording of a run's outcome, shared by the terminal, the report, Prefect and notifications."""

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
    warnings = [f"Warning: {text}" for text in result.verdict.warnings] if result.verdict else []
    return "\n  ".join([headline(result), *failed_checks(result), *warnings])


def basis(verdict: Verdict) -> str:
    if verdict.same_data:
        return "Both models were scored on the same held-out data."
    return "The champion's scores are the metrics that its own run recorded, maybe on other data."


def score_rows(result: RunResult) -> list[tuple[str, float | None, float | None]]:
    """Each metric, with this run's value and the champion's."""
    champions = result.verdict.champion_metrics if result.verdict else {}
    names = result.metrics | champions
    return [(name, result.metrics.get(name), champions.get(name)) for name in names]
