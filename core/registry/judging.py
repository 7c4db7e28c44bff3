"""Makes all of the gate's checks of one model, beside one champion."""

from __future__ import annotations

from collections.abc import Callable

from gpuflow.core.job.metrics import main_metric
from gpuflow.core.job.schema import runs_own_program
from gpuflow.core.registry.checks import (
    bound_checks,
    class_checks,
    comparison,
    data_checks,
    floor_checks,
    sample_warnings,
)
from gpuflow.core.registry.comparison import (
    ChampionScores,
    beats_baseline,
    collapse,
    compare_reported,
    compare_within_noise,
)
from gpuflow.core.registry.drift import drift_of, side_by_side
from gpuflow.core.registry.versions import Version
from gpuflow.core.result import Check, Verdict
from gpuflow.core.run.answers import HeldOut, find_answers
from gpuflow.core.run.data_summary import stored_summary
from gpuflow.core.run.profile import find_profile
from gpuflow.core.run.record import Baseline, find_record
from gpuflow.core.run.run import Run
from gpuflow.core.run.settings import differing_settings
from gpuflow.training.formats.booleans import positions_in

# With another value of these, rows that the champion has trained on may now be held out.
_DECIDE_THE_SPLIT = (
    *("data.split.by", "data.split.fraction", "data.split.test", "data.split.time"),
    *("data.features", "data.drop", "data.text"),
)


class CannotScore(Exception):
    """The champion does not run on this run's held-out data."""


# Scores a champion on the run's held-out data.
Scorer = Callable[[Version], ChampionScores]


def needs_scoring(run: Run, champion: Version) -> bool:
    """Return whether the comparison takes scores that the champion's own run has not recorded."""
    compare, is_script = run.job.gate.compare, runs_own_program(run.job)
    if compare is False or champion.is_script != is_script:
        return False
    is_same_data = champion.data_version and champion.data_version == run.record.data_version
    if is_script:
        return bool(run.job.evaluate.script) and not is_same_data
    lacks_answers = compare is None and find_answers(run.store, champion.run_id) is None
    # The report shows what it writes for this run's prompts.
    return not is_same_data or lacks_answers or run.job.train.kind.generates


def judge(run: Run, champion: Version | None, scorer: Scorer) -> Verdict:
    """Return the verdict. It is `held` only for a doubt, since pins and approvals come later."""
    gate, record = run.job.gate, run.record
    held_out = find_answers(run.store, run.id)
    verdict = Verdict(passed=False, warnings=sample_warnings(record.data, record.per_class))
    record.baseline = baseline = _baseline(run, champion) if champion else None

    # These fail a model whatever is wrong with its data.
    firm = [*bound_checks(gate, record.metrics), *class_checks(gate, record.per_class)]
    if not runs_own_program(run.job):
        firm += floor_checks(run.job.train.kind, gate, record.metrics)
    firm += [Check(passed=False, text=text) for text in record.not_finite]
    if champion and baseline and record.data and baseline.data:
        is_alike = champion.is_script == runs_own_program(run.job)
        firm += data_checks(gate, record.data, baseline.data) if is_alike else []

    verdict.doubts = _drifted_columns(run, champion)
    if champion and baseline:
        _compare(run, champion, baseline, held_out, scorer, verdict)
    elif gate.compare and gate.compare.metric not in record.metrics:
        # As champion, it would be one that no later model could be compared with.
        firm.append(comparison(gate.compare, record.metrics, {}))
    if gate.baseline and held_out and (dataset := run.dataset()):
        verdict.checks += beats_baseline(run.job.train.kind, dataset, held_out, record.metrics)

    if gate.allow_drift and not verdict.held:
        verdict.warnings, verdict.doubts = [*verdict.warnings, *verdict.doubts], []
    if verdict.doubts:
        # Scores on broken data say nothing of a model, so a person decides.
        verdict.held = verdict.held or "drift"
    if not all(check.passed for check in firm):
        verdict.held = None
    verdict.checks = [*firm, *verdict.checks]
    verdict.passed = all(check.passed for check in verdict.checks)
    return verdict


def _compare(
    run: Run,
    champion: Version,
    baseline: Baseline,
    held_out: HeldOut | None,
    scorer: Scorer,
    verdict: Verdict,
) -> None:
    """Add to the verdict how the model does beside the champion."""
    compare, record, task = run.job.gate.compare, run.record, run.job.train.kind
    is_builtin = not (champion.is_script or runs_own_program(run.job))
    scores = recorded = ChampionScores(champion.metrics, baseline.per_class)
    verdict.champion, verdict.champion_metrics = champion.version, champion.metrics
    verdict.same_data = is_builtin and champion.data_version == record.data_version

    if is_builtin and compare is None and _has_other_split(run, champion, baseline):
        verdict.warnings.append(
            "the columns or the split have changed, so the champion may have trained on rows "
            "that are now held out, and its recorded scores are used"
        )
    elif needs_scoring(run, champion) and (held_out or not verdict.same_data):
        try:
            scores, verdict.same_data = scorer(champion), True
        except CannotScore as error:
            text = f"the champion cannot be scored on this run's data: {error}"
            if compare and is_builtin:
                verdict.checks.append(Check(passed=False, text=text))
                return
            verdict.warnings.append(f"{text}. Its recorded scores are used")
        else:
            learnt = baseline.data.learnt if baseline.data else []
            known = positions_in([each.name for each in record.per_class], learnt)
            verdict.doubts += filter(None, [collapse(task, recorded, scores, held_out, known)])
    elif held_out and verdict.same_data:
        theirs = find_answers(run.store, champion.run_id)
        if theirs and theirs.labels == held_out.labels:
            scores = ChampionScores(champion.metrics, baseline.per_class, theirs.answers)
    verdict.champion_metrics, baseline.per_class = scores.metrics, scores.per_class

    if compare is False:
        return
    if is_builtin and task.generates and scores is recorded and "model.name" in baseline.settings:
        verdict.held = "incomparable"
        verdict.doubts.append(
            "the champion has another base, whose tokens may differ, so the loss that it has "
            "recorded cannot be compared"
        )
    elif compare:
        verdict.checks.append(comparison(compare, record.metrics, scores.metrics))
    elif is_builtin and held_out and record.metrics.keys() & scores.metrics.keys():
        verdict.checks.append(compare_within_noise(task, record, held_out, scores))
    elif check := compare_reported(record.metrics, scores.metrics):
        verdict.checks.append(check)
    elif name := main_metric(scores.metrics):
        verdict.held = "incomparable"
        verdict.doubts.append(f"the champion is known by its {name}, and this run reports none")
    else:
        verdict.warnings.append(
            "nothing was compared, as the champion has no score whose name says which way is "
            "better. Report one in metrics.json, or set gate.compare"
        )


def _drifted_columns(run: Run, champion: Version | None) -> list[str]:
    if (own := find_profile(run.store, run.id)) is None:
        return []
    champions = find_profile(run.store, champion.run_id) if champion else None
    drifted = drift_of(own, champions)
    run.record.columns = side_by_side(own, champions, drifted)
    return list(drifted.values())


def _has_other_split(run: Run, champion: Version, baseline: Baseline) -> bool:
    """Return whether the champion's run may have held out other samples.

    A table's rows are held out by a hash of their features, so its columns count too.
    """
    own, champions = (find_profile(run.store, each) for each in (run.id, champion.run_id))
    has_other_columns = own and champions and own.columns.keys() != champions.columns.keys()
    return bool(has_other_columns or baseline.settings.keys() & _DECIDE_THE_SPLIT)


def _baseline(run: Run, champion: Version) -> Baseline:
    record = find_record(run.store, champion.run_id)
    baseline = Baseline(data=stored_summary(run.store, champion.run_id, record))
    if record:
        before, now = differing_settings([record, run.record])
        baseline.settings = {name: (before[name], now[name]) for name in now}
        baseline.per_class = record.per_class
    return baseline
