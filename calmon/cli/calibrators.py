"""Commands for baselines, refits and the registry."""

import json
from typing import TYPE_CHECKING, Any

import click

from calmon.cli import options
from calmon.cli.output import cell, print_json, say, show

if TYPE_CHECKING:
    from calmon.cli.place import Place


def described(artifact: dict[str, Any]) -> str:
    temperature = artifact["parameters"].get("temperature") if artifact["parameters"]["kind"] == "temperature" else None
    return f"{artifact['calibrator_version']} ({f'T = {temperature:.4f}' if temperature else artifact['method']})"


@click.command()
@click.argument("file", required=False)
@options.classes
@click.option("--model-version", metavar="V", help="The `model_version` that the logs carry.")
@click.option(
    "--temperature",
    type=options.Number(0, min_open=True),
    metavar="T",
    help="The temperature in service; 1 for none. Without it, one is fitted.",
)
@click.option("--calibrator-version", metavar="C", help="The `calibrator_version` that the logs carry.")
@click.option(
    "--prior", metavar="A=0.2,B=0.8", help="The training mix of classes, to use in place of the file's predictions."
)
@options.time_range
@click.option("--replace", is_flag=True, help="Forget this model version's calibrators and start over.")
@options.as_json
@options.placed
def baseline(
    place: "Place",
    file: str | None,
    classes: str | None,
    model_version: str | None,
    temperature: float | None,
    calibrator_version: str | None,
    prior: str | None,
    start: str | None,
    end: str | None,
    replace: bool,
    as_json: bool,
) -> None:
    """Record what good looks like for a model version: from a validation FILE, or from stored traffic with --from.

    Example: calmon baseline validation.jsonl --classes faq,order,refund --model-version v12 --temperature 1.4
    """
    from calmon.calibration.release import release_report
    from calmon.cli.workbench import note_strangers
    from calmon.jobs.baseline import baseline_of
    from calmon.monitor.reading.validation import read_sample
    from calmon.schemas.artifact import Artifact, Temperature

    if bool(file) == bool(start or end):
        raise click.UsageError("give either a validation FILE or a stored range with --from")
    config, summary = place.setup().config, {}
    if file is None:
        first = None
        if classes or temperature:
            if not (classes and temperature):
                raise click.UsageError("a first baseline from stored traffic needs both --classes and --temperature")
            names = tuple(options.names(classes) or ())
            first = Artifact(
                model_version="-",
                calibrator_version=calibrator_version or "",
                classes=names,
                parameters=Temperature(temperature),
                policy=config.policy,
            )
        stored = place.call(
            "POST", "/local/baseline/window", model_version=model_version, start=start, end=end, artifact=first
        )
    else:
        if not model_version:
            raise click.UsageError("give the --model-version that the logs carry")
        sample = read_sample(file, options.names(classes), config)
        note_strangers(sample)
        shares = {
            name: options.Number(0).convert(share, None, None)
            for name, share in options.pairs(options.names(prior) or (), "--prior").items()
        }
        artifact, reference = baseline_of(sample, model_version, config, temperature, calibrator_version, shares)
        report = release_report(sample, artifact.parameters)
        with place.opened(create=True):
            stored = place.call("POST", "/local/baseline", artifact=artifact, reference=reference, replace=replace)
        summary = report.summary | {
            "weak_groups": [row for row in report.groups if row["weak"]],
            "weak_bins": report.weak_bins,
        }
    if as_json:
        print_json(
            [
                {name: stored[name] for name in ("model_version", "calibrator_version", "classes")}
                | {"temperature": stored["parameters"].get("temperature")}
                | summary
            ]
        )
        return
    say(f"The baseline of {stored['model_version']} is recorded, under calibrator {described(stored)}.")
    if summary:
        show(
            [summary],
            [
                "labels",
                "accuracy",
                "confidence",
                "ECE=ece",
                "ECE 95%=ece_interval",
                "kind=ece_kind",
                "NLL=nll",
                "Brier=brier",
            ],
        )
        for row in summary["weak_groups"][:30]:
            say(f"Already weak: {row['field']}={row['value']}, ECE {row['ece']:.3f} on {row['labels']:,} rows.")
        for row in summary["weak_bins"]:
            say(f"Already weak: the bin {cell(row['bin'])}, with a gap of {row['gap']:+.3f}.")
        if summary["cause"] != "none":
            say(f"One temperature is not enough: {summary['diagnosis']}. See `calmon compare`.")


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
@options.model_version
@options.as_json
@options.placed
def refit(place: "Place", as_json: bool, **parameters: Any) -> None:
    """Refit the temperature on the last 14 days, and promote it if it passes the gate."""
    runs = place.call("POST", "/v1/refit", **parameters)
    if as_json:
        print_json({"type": "refit"} | run for run in runs)
    for run in () if as_json else runs:
        say(f"{run['model_version']}: {'would be ' * run['dry_run']}{run['outcome']}. {run['reason']}")
        if run["candidates"]:
            show(run["candidates"], ["last hours=hours", "labels", "T=temperature", "held-out NLL=held_out_nll"])
        for version in filter(None, dict.fromkeys([run["calibrator_version"], *run["proposals"]])):
            say(f"New calibrator: {version}{' (proposed)' * (version in run['proposals'])}")


@click.command()
@click.option("--limit", type=int, default=20, help="How many of the latest to show.")
@options.model_version
@options.as_json
@options.placed
def runs(place: "Place", as_json: bool, **parameters: Any) -> None:
    """Show the refit job's runs. --json adds their windows, candidates and figures."""
    show(
        place.call("GET", "/v1/runs", **parameters),
        ["time", "model=model_version", "trigger", "outcome", "T=temperature", "labels", "reason"],
        as_json,
        "No refit has run.",
    )


@click.group()
def calibrators() -> None:
    """List, show, promote, roll back and pin calibrators."""


@calibrators.command("list")
@options.model_version
@options.as_json
@options.placed
def list_calibrators(place: "Place", model_version: str | None, as_json: bool) -> None:
    """Show every calibrator and its status."""
    columns = [
        "model=model_version",
        "version=calibrator_version",
        "status",
        "method",
        "T=temperature",
        "threshold",
        "coverage=expected_coverage",
        "created_at",
    ]
    show(place.call("GET", "/v1/calibrators", model_version=model_version), columns, as_json, "No calibrators.")


@calibrators.command("show")
@click.argument("version", required=False)
@options.model_version
@options.as_json
@options.placed
def show_calibrator(place: "Place", as_json: bool, **parameters: Any) -> None:
    """Print a calibrator's artifact, by default the active one. A `Router` can follow the printed file."""
    click.echo(json.dumps(place.call("GET", "/v1/calibrator", **parameters), indent=None if as_json else 2))


@calibrators.command()
@click.argument("version")
@options.model_version
@options.placed
def promote(place: "Place", **parameters: Any) -> None:
    """Make a calibrator active. It is rolled back if new labels show it to be worse, unless it is pinned."""
    say(f"{described(place.call('POST', '/v1/promote', **parameters))} is active.")


@calibrators.command()
@options.model_version
@options.placed
def rollback(place: "Place", **parameters: Any) -> None:
    """Return to the calibrator that was active before the last promotion."""
    say(f"{described(place.call('POST', '/v1/rollback', **parameters))} is active.")


@calibrators.command()
@click.argument("version", required=False)
@options.model_version
@options.placed
def pin(place: "Place", **parameters: Any) -> None:
    """Hold a calibrator in place, by default the active one. Refits then only propose."""
    say(f"{described(place.call('POST', '/v1/pin', **parameters))} is pinned.")


@calibrators.command()
@options.model_version
@options.placed
def unpin(place: "Place", **parameters: Any) -> None:
    """Let promotions and rollbacks happen again."""
    say(f"{described(place.call('POST', '/v1/pin', pinned=False, **parameters))} is no longer pinned.")


@click.command()
@click.argument("model_version")
@click.option("--undo", is_flag=True, help="Judge it again.")
@options.placed
def retire(place: "Place", model_version: str, undo: bool) -> None:
    """Stop judging and refitting a model version, and resolve its alerts. Its data stays."""
    place.call("POST", "/v1/retire", model_version=model_version, retired=not undo)
    say(f"{model_version} is {'judged again' if undo else 'retired'}.")


COMMANDS = [baseline, refit, runs, calibrators, retire]
