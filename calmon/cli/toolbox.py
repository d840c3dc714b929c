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
    from calmon.cli.state_client import StateClient
    from calmon.cli.workbench import Workbench

_SHARE = options.Number(0, 1, min_open=True, max_open=True)
_METHODS = "temperature, class_temperature, segment_temperature:FIELD, bias, vector, dirichlet, platt or isotonic"
_delivery = options.together(
    click.option("--publish", is_flag=True, help="Register the result as a proposed calibrator."),
    click.option("--promote", is_flag=True, help="Register it and make it active."),
    click.option(
        "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Write its artifact to this file."
    ),
)
_calibrator = options.together(
    click.option("--temperature", type=options.Number(0, min_open=True), metavar="T", help="Use this temperature."),
    click.option(
        "--method",
        metavar="NAME",
        help="Fit this calibrator. With neither, the model's active one is used, or a fitted temperature.",
    ),
)


def on_workbench(command: options.Command) -> options.Command:
    @options.together(
        click.argument("file", required=False),
        options.classes,
        options.model_version,
        options.time_range,
        options.as_json,
        options.with_state,
    )
    @wraps(command)
    def with_workbench(client: "StateClient", **given: Any) -> None:
        from calmon.cli.workbench import Workbench

        command(
            Workbench(client, *(given.pop(name) for name in ("file", "classes", "model_version", "start", "end"))),
            **given,
        )

    return with_workbench


@click.command()
@click.option(
    "--method", "methods", multiple=True, metavar="NAME", help=f"One of {_METHODS}. Repeatable; by default all."
)
@click.option("--folds", type=click.IntRange(2, 20), default=5, help="Cross-validation folds.")
@on_workbench
def compare(bench: "Workbench", methods: Sequence[str], folds: int, as_json: bool) -> None:
    """Cross-validate calibrators on a validation FILE or a stored window."""
    from calmon.calibration.compare import compare as run
    from calmon.calibration.diagnosis import diagnose
    from calmon.calibration.fitting import methods_for

    rows = []
    with progress(len(methods or methods_for(bench.sample)) + 1, "fitting", "method") as bar:
        for row in run(bench.sample, methods, folds):
            rows.append(row._asdict())
            bar.update()
    auc = ["AUC=auc"] * (len(bench.sample.classes) == 2)
    show(
        rows,
        ["method", "ECE=ece", "ECE 95%=ece_interval", "MCE=mce", "NLL=nll", "Brier=brier", "accuracy", *auc, "flipped"],
        as_json,
    )
    if not as_json:
        say(f"\n{len(bench.sample):,} labels, {folds} folds, {rows[0]['ece_kind'].replace('_', '-')} ECE.")
        if not methods:
            say(f"Diagnosis: {diagnose(bench.assessed(bench.calibrator(method='temperature')[1])).explanation}.")


@click.command()
@click.option("--method", metavar="NAME", default="temperature", help=f"One of {_METHODS}.")
@_delivery
@on_workbench
def fit(bench: "Workbench", method: str, as_json: bool, **delivery: Any) -> None:
    """Fit one calibrator on a validation FILE or a stored window, and publish or save it.

    Example: calmon fit --from 2026-04-20 --method bias --publish
    """
    from calmon.calibration.compare import compare as run

    method, calibrator = bench.calibrator(method=method)
    quality = list(run(bench.sample, [method]))[-1]
    version = bench.deliver(
        method,
        calibrator,
        bench.policy,
        {"after": {"ece": quality.ece, "nll": quality.nll}, "flipped": quality.flipped},
        **delivery,
    )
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
@_calibrator
@_delivery
@on_workbench
def thresholds(
    bench: "Workbench",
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
    from calmon.calibration.thresholds import GRID, Tuner

    if (risk and cheapest) or (not (risk or cheapest) and (per_class or any(delivery.values()))):
        raise click.UsageError("choose thresholds by either --risk or --cheapest")
    method, calibrator = bench.calibrator(temperature, method)
    tuner = Tuner(bench.assessed(calibrator), bench.policy, bench.config.costs)
    if not (risk or cheapest):
        curve = tuner.curve()
        columns = {
            "threshold": GRID,
            "coverage": curve.coverage,
            "risk": curve.risk,
            "risk_bound": curve.risk_bound(confidence),
            "daily_cost": tuner.costs() * requests_per_day,
        }
        rows = [
            dict(zip(columns, row, strict=True))
            for row in zip(*(column.tolist() for column in columns.values()), strict=True)
        ]
        shown = [
            row
            for row in rows
            if row["threshold"] >= bench.policy.fallback_below
            and (as_json or round(row["threshold"] * 100, 6) % 5 == 0 or row["threshold"] in (0.97, 0.99))
        ]
        show(shown, list(columns), as_json)
        return
    chosen = tuner.for_risk(risk, confidence, per_class) if risk else tuner.for_cost(per_class)
    if risk and not chosen.coverage:
        raise CalmonError(
            f"no threshold is sure to keep risk under {risk:.1%} at {confidence:.0%} confidence on "
            f"{len(bench.sample):,} labels"
        )
    version = bench.deliver(
        method, calibrator, chosen.policy, {"coverage": chosen.coverage, "risk": chosen.risk}, **delivery
    )
    rows = [
        {
            "policy": name,
            "threshold": o.policy.threshold,
            "class_thresholds": o.policy.class_thresholds,
            "coverage": o.coverage,
            "risk": o.risk,
            "daily_cost": o.cost_per_request * requests_per_day,
        }
        for name, o in (("current", tuner.outcome(bench.policy)), ("chosen", chosen))
    ]
    rows[1]["calibrator_version"] = version
    rows[1]["threshold"] = None if per_class else chosen.policy.threshold
    show(rows, ["policy", "threshold", "coverage", "risk", "daily_cost"], as_json)
    if per_class and not as_json:
        say(f"\nBy class (over 1 means never): {cell(chosen.policy.class_thresholds)}")


@click.command()
@click.option("--max-ece", type=options.Number(0), default=0.05, help="Fail above this ECE.")
@click.option("--max-nll", type=options.Number(0), help="Fail above this NLL.")
@click.option("--max-brier", type=options.Number(0), help="Fail above this Brier score.")
@click.option("--min-accuracy", type=options.Number(0, 1), help="Fail below this accuracy.")
@_calibrator
@on_workbench
def gate(bench: "Workbench", temperature: float | None, method: str | None, as_json: bool, **limits: Any) -> None:
    """A release gate for training pipelines: report on a validation FILE, and fail if a limit is missed.

    Example: calmon gate validation.parquet --classes faq,order,refund --max-ece 0.03 --min-accuracy 0.9
    """
    from calmon.calibration.release import Limits, release_report

    method, calibrator = bench.calibrator(temperature, method)
    report, used = (
        release_report(bench.sample, calibrator, Limits(**limits)),
        {"method": method, "temperature": getattr(calibrator, "temperature", None)},
    )
    if as_json:
        print_json(
            [
                {"passed": not report.failures}
                | used
                | report.summary
                | {k: v for k, v in report._asdict().items() if k != "summary"}
            ]
        )
    else:
        auc = ["AUC=auc"] * (len(bench.sample.classes) == 2)
        show(
            [used | report.summary],
            [
                "method",
                "T=temperature",
                "labels",
                "accuracy",
                "ECE=ece",
                "ECE 95%=ece_interval",
                "kind=ece_kind",
                "NLL=nll",
                "Brier=brier",
                *auc,
            ],
        )
        say(
            f"\nConfidence is {cell(report.summary['confidence_when_right'])} on right answers and "
            f"{cell(report.summary['confidence_when_wrong'])} on wrong ones.\n"
        )
        show(report.groups, ["field", "value", "labels", "accuracy", "confidence", "ECE=ece", *auc, "weak"])
        click.echo()
        show(report.sweep, ["T=temperature", "confidence", "ECE=ece", "NLL=nll", "Brier=brier"])
        say(f"\nDiagnosis: {report.summary['diagnosis']}.{'' if report.failures else ' Passed.'}")
    if report.failures:
        raise CalmonError(f"the gate failed: {'; '.join(report.failures)}")


COMMANDS = [compare, fit, thresholds, gate]
