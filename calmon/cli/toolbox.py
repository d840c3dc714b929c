"""Commands for an ML engineer, on a validation FILE or, without one, on a stored window."""

from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from calmon.cli import options
from calmon.cli.output import cell, print_json, progress, say, show
from calmon.errors import CalmonError

if TYPE_CHECKING:
    from calmon.calibration.release import Report
    from calmon.calibration.thresholds import Outcome, Tuner
    from calmon.cli.state_client import StateClient
    from calmon.cli.toolbox_input import ToolboxInput

_SHARE = options.Number(0, 1, min_open=True, max_open=True)
_METHODS = "temperature, class_temperature, segment_temperature:FIELD, bias, vector, dirichlet, platt or isotonic"
# A table has no room for the whole grid of thresholds, so it shows each multiple of this, and two strict ones.
_TABLE_STEP_PERCENT = 5
_STRICT_THRESHOLDS = (0.97, 0.99)
_delivery_options = options.together(
    click.option("--publish", is_flag=True, help="Register the result as a proposed calibrator."),
    click.option("--promote", is_flag=True, help="Register it and make it active."),
    click.option(
        "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write its artifact to this file."
    ),
)
_calibrator_options = options.together(
    click.option("--temperature", type=options.Number(0, min_open=True), metavar="T", help="Use this temperature."),
    click.option(
        "--method",
        metavar="NAME",
        help="Fit this calibrator. With neither, the model's active one is used, or a fitted temperature.",
    ),
)


def _with_input(command: options.Command) -> options.Command:
    """Add the options that choose a sample, and hand the command a `ToolboxInput` as its first argument."""

    @options.together(
        click.argument("file", required=False),
        options.classes,
        options.model_version,
        options.time_range,
        options.as_json,
        options.with_state,
    )
    @wraps(command)
    def with_input(
        client: "StateClient",
        file: str | None,
        classes: str | None,
        model_version: str | None,
        start: str | None,
        end: str | None,
        **others: Any,
    ) -> None:
        from calmon.cli.toolbox_input import ToolboxInput

        command(ToolboxInput(client, file, classes, model_version, start, end), **others)

    return with_input


def _auc_column(binary: bool) -> list[str]:
    return ["AUC=auc"] if binary else []


@click.command()
@click.option(
    "--method", "methods", multiple=True, metavar="NAME", help=f"One of {_METHODS}. Repeatable; by default all."
)
@click.option("--folds", type=click.IntRange(2, 20), default=5, help="Cross-validation folds.")
@_with_input
def compare(given: "ToolboxInput", methods: Sequence[str], folds: int, as_json: bool) -> None:
    """Cross-validate calibrators on a validation FILE or a stored window."""
    from calmon.calibration.compare import compare as cross_validate
    from calmon.calibration.diagnosis import diagnose
    from calmon.calibration.fitting import methods_for

    rows = []
    steps = len(methods or methods_for(given.sample)) + 1  # the uncalibrated scores get a row too
    with progress(steps, "fitting", "method") as bar:
        for row in cross_validate(given.sample, methods, folds):
            rows.append(row._asdict())
            bar.update()
    auc = _auc_column(given.binary)
    show(
        rows,
        ["method", "ECE=ece", "ECE 95%=ece_interval", "MCE=mce", "NLL=nll", "Brier=brier", "accuracy", *auc, "flipped"],
        as_json,
    )
    if not as_json:
        say(f"\n{len(given.sample):,} labels, {folds} folds, {rows[0]['ece_kind'].replace('_', '-')} ECE.")
        if not methods:
            _, temperature = given.calibrator(method="temperature")
            say(f"Diagnosis: {diagnose(given.assessed(temperature)).explanation}.")


@click.command()
@click.option("--method", metavar="NAME", default="temperature", help=f"One of {_METHODS}.")
@_delivery_options
@_with_input
def fit(given: "ToolboxInput", method: str, as_json: bool, **delivery: Any) -> None:
    """Fit one calibrator on a validation FILE or a stored window, and publish or save it.

    Example: calmon fit --from 2026-04-20 --method bias --publish
    """
    from calmon.calibration.compare import compare as cross_validate

    method, calibrator = given.calibrator(method=method)
    quality = list(cross_validate(given.sample, [method]))[-1]
    evidence = {"after": {"ece": quality.ece, "nll": quality.nll}, "flipped": quality.flipped}
    version = given.deliver(method, calibrator, given.policy, evidence, **delivery)
    row = quality._asdict() | {
        "temperature": getattr(calibrator, "temperature", None),
        "calibrator_version": version,
        "parameters": calibrator,
    }
    show(
        [row],
        ["method", "T=temperature", "ECE=ece", "ECE 95%=ece_interval", "NLL=nll", "Brier=brier", "flipped"],
        as_json,
    )


@click.command()
@click.option("--risk", type=_SHARE, help="Choose the lowest thresholds that keep wrong routes under this share.")
@click.option("--confidence", type=_SHARE, default=0.95, help="How sure that must be.")
@click.option("--cheapest", is_flag=True, help="Choose the thresholds that cost least, at the prices in [costs].")
@click.option("--per-class", is_flag=True, help="Choose one threshold for each class.")
@click.option("--requests-per-day", type=click.IntRange(1), default=100_000, help="For the daily cost.")
@_calibrator_options
@_delivery_options
@_with_input
def thresholds(
    given: "ToolboxInput",
    risk: float | None,
    confidence: float,
    cheapest: bool,
    per_class: bool,
    requests_per_day: int,
    temperature: float | None,
    method: str | None,
    as_json: bool,
    **delivery: Any,
) -> None:
    """Show coverage against risk and cost, or choose thresholds with --risk or --cheapest.

    Example: calmon thresholds validation.jsonl --model-version v12 --risk 0.03 --publish
    """
    from calmon.calibration.thresholds import Tuner

    chooses = bool(risk) or cheapest
    needs_choice = per_class or any(delivery.values())
    if (risk and cheapest) or (needs_choice and not chooses):
        raise click.UsageError("choose thresholds by either --risk or --cheapest")
    method, calibrator = given.calibrator(temperature, method)
    tuner = Tuner(given.assessed(calibrator), given.policy, given.config.costs)
    if not chooses:
        _show_curve(tuner, given.policy.fallback_below, confidence, requests_per_day, as_json)
        return
    chosen = tuner.for_risk(risk, confidence, per_class) if risk else tuner.for_cost(per_class)
    if risk and not chosen.coverage:
        raise CalmonError(
            f"no threshold is sure to keep risk under {risk:.1%} at {confidence:.0%} confidence on "
            f"{len(given.sample):,} labels"
        )
    evidence = {"coverage": chosen.coverage, "risk": chosen.risk}
    version = given.deliver(method, calibrator, chosen.policy, evidence, **delivery)
    current_row = _policy_row("current", tuner.outcome(given.policy), requests_per_day)
    chosen_row = _policy_row("chosen", chosen, requests_per_day) | {"calibrator_version": version}
    if per_class:
        chosen_row["threshold"] = None
    show([current_row, chosen_row], ["policy", "threshold", "coverage", "risk", "daily_cost"], as_json)
    if per_class and not as_json:
        say(f"\nBy class (over 1 means never): {cell(chosen.policy.class_thresholds)}")


def _show_curve(tuner: "Tuner", lowest: float, confidence: float, requests_per_day: int, as_json: bool) -> None:
    """Print coverage, risk and cost at each threshold from `lowest` up."""
    from calmon.calibration.thresholds import GRID

    curve = tuner.curve()
    columns = {
        "threshold": GRID,
        "coverage": curve.coverage,
        "risk": curve.risk,
        "risk_bound": curve.risk_bound(confidence),
        "daily_cost": tuner.costs() * requests_per_day,
    }
    rows = [
        {name: column[step].item() for name, column in columns.items()}
        for step, threshold in enumerate(GRID.tolist())
        if threshold >= lowest and (as_json or _is_in_table(threshold))
    ]
    show(rows, list(columns), as_json)


def _is_in_table(threshold: float) -> bool:
    percent = round(threshold * 100, ndigits=6)  # 0.55 * 100 is not quite 55
    return percent % _TABLE_STEP_PERCENT == 0 or threshold in _STRICT_THRESHOLDS


def _policy_row(name: str, outcome: "Outcome", requests_per_day: int) -> dict[str, Any]:
    return {
        "policy": name,
        "threshold": outcome.policy.threshold,
        "class_thresholds": outcome.policy.class_thresholds,
        "coverage": outcome.coverage,
        "risk": outcome.risk,
        "daily_cost": outcome.cost_per_request * requests_per_day,
    }


@click.command()
@click.option("--max-ece", type=options.Number(0), default=0.05, help="Fail above this ECE.")
@click.option("--max-nll", type=options.Number(0), help="Fail above this NLL.")
@click.option("--max-brier", type=options.Number(0), help="Fail above this Brier score.")
@click.option("--min-accuracy", type=options.Number(0, 1), help="Fail below this accuracy.")
@_calibrator_options
@_with_input
def gate(given: "ToolboxInput", temperature: float | None, method: str | None, as_json: bool, **limits: Any) -> None:
    """A release gate for training pipelines: report on a validation FILE, and fail if a limit is missed.

    Example: calmon gate validation.parquet --classes faq,order,refund --max-ece 0.03 --min-accuracy 0.9
    """
    from calmon.calibration.release import Limits, release_report

    method, calibrator = given.calibrator(temperature, method)
    report = release_report(given.sample, calibrator, Limits(**limits))
    used = {"method": method, "temperature": getattr(calibrator, "temperature", None)}
    if as_json:
        details = {name: part for name, part in report._asdict().items() if name != "summary"}
        print_json([{"passed": not report.failures} | used | report.summary | details])
    else:
        _show_release_report(report, used, given.binary)
    if report.failures:
        raise CalmonError(f"the gate failed: {'; '.join(report.failures)}")


def _show_release_report(report: "Report", used: dict[str, Any], binary: bool) -> None:
    summary = report.summary
    auc = _auc_column(binary)
    quality = ["accuracy", "ECE=ece", "ECE 95%=ece_interval", "kind=ece_kind", "NLL=nll", "Brier=brier", *auc]
    show([used | summary], ["method", "T=temperature", "labels", *quality])
    say(
        f"\nConfidence is {cell(summary['confidence_when_right'])} on right answers and "
        f"{cell(summary['confidence_when_wrong'])} on wrong ones.\n"
    )
    show(report.groups, ["field", "value", "labels", "accuracy", "confidence", "ECE=ece", *auc, "weak"])
    click.echo()
    show(report.sweep, ["T=temperature", "confidence", "ECE=ece", "NLL=nll", "Brier=brier"])
    verdict = "" if report.failures else " Passed."
    say(f"\nDiagnosis: {summary['diagnosis']}.{verdict}")


COMMANDS = [compare, fit, thresholds, gate]
