"""What the toolbox commands work on: a validation file or a stored window, and the calibrator in service."""

from pathlib import Path
from typing import Any

import click
import msgspec

from calmon.calibration.assess import Assessment
from calmon.calibration.fitting import fit, predict
from calmon.calibration.sample import Sample
from calmon.cli import options
from calmon.cli.output import described, say
from calmon.cli.state_client import StateClient
from calmon.disk import write_atomically
from calmon.monitor.reading.validation import read_sample
from calmon.monitor.reference import reference_of
from calmon.reports.samples import unpack_sample
from calmon.schemas.artifact import Artifact, Calibrator, Policy, Temperature, dump_artifact, load_artifact


def note_strangers(sample: Sample) -> None:
    if count := int((sample.labels < 0).sum()):
        say(f"{count:,} of {len(sample):,} labels are outside the class list, and count as wrong.", to_stderr=True)


class Workbench:
    def __init__(
        self,
        client: StateClient,
        file: str | None,
        classes: str | None,
        model_version: str | None,
        start: str | None,
        end: str | None,
    ) -> None:
        if file and (start or end):
            raise click.UsageError("give either a FILE or a stored range, not both")
        self._client, self._setup, self.model_version = client, client.setup(), model_version
        self.config, self.active = self._setup.config, None
        if not file or model_version in self._setup.catalog.versions:
            self.active = load_artifact(
                msgspec.json.encode(client.call("GET", "/v1/calibrator", model_version=model_version))
            )
            self.model_version = self.active.model_version
        if file:
            models = list(self._setup.catalog.versions.values())
            known = self.active or (models[0] if len(models) == 1 else None)
            self.sample = read_sample(file, options.names(classes) or (known.classes if known else None), self.config)
        else:
            self.sample, period = unpack_sample(
                client.call("GET", "/local/sample", model_version=model_version, start=start, end=end)
            )
            say(f"Using {len(self.sample):,} labels from {period}.", to_stderr=True)
        note_strangers(self.sample)
        self.policy = self.active.policy if self.active else self.config.policy

    def calibrator(self, temperature: float | None = None, method: str | None = None) -> tuple[str, Calibrator]:
        """The one that the options name; else the active one; else a fitted temperature."""
        if temperature and method:
            raise click.UsageError("give --temperature or --method, not both")
        if temperature:
            return "temperature", Temperature(temperature)
        if self.active and not method:
            return self.active.method, self.active.parameters
        return method or "temperature", fit(method or "temperature", self.sample)

    def assessed(self, calibrator: Calibrator) -> Assessment:
        return Assessment(self.sample, predict(calibrator, self.sample))

    def deliver(
        self,
        method: str,
        calibrator: Calibrator,
        policy: Policy,
        evidence: dict[str, Any],
        publish: bool,
        promote: bool,
        output: Path | None,
    ) -> str | None:
        """Register the calibrator or write it to a file, as asked. Returns its version, if it got one."""
        if not (publish or promote or output):
            return None
        if not self.model_version:
            raise click.UsageError("an artifact is tied to a model, so give --model-version")
        artifact = Artifact(
            model_version=self.model_version,
            calibrator_version=output.stem if output else "",
            classes=self.sample.classes,
            method=method,
            parameters=calibrator,
            policy=policy,
            evidence={"labels": len(self.sample)} | evidence,
        )
        if publish or promote:
            reference = reference_of(self.sample, artifact, self._setup.settings)
            artifact = msgspec.convert(
                self._client.call(
                    "POST", "/local/calibrators", artifact=artifact, reference=reference, promote=promote
                ),
                Artifact,
            )
            version = artifact.calibrator_version
            say(
                f"{described(msgspec.to_builtins(artifact))} is active."
                if promote
                else f"Published {version}. To serve it: calmon calibrators promote {version}",
                to_stderr=True,
            )
        if output:
            write_atomically(output, dump_artifact(artifact))
            say(f"Wrote {output}", to_stderr=True)
        return artifact.calibrator_version
