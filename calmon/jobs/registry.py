"""Changing the catalog: baselines, new calibrators, and the pointer to the active one.

The database is the truth. A change and its notice commit together, and only then are the files that routers follow
replaced. A crash in between leaves the old file, which the next start rewrites.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace as changed
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from calmon.data.catalog import OWN_VERSION, Activation, Catalog, ModelVersion, Reference, VersionState
from calmon.disk import write_atomically
from calmon.errors import CalmonError
from calmon.monitor.aggregate import Aggregator
from calmon.monitor.pipeline import Pipeline
from calmon.monitor.queries import StoredHistory
from calmon.schemas.alerts import Alert
from calmon.schemas.artifact import Artifact, active_path, dump_artifact
from calmon.schemas.times import iso
from calmon.storage.database import Transaction

Announce = Callable[[Transaction, Alert, float], None]


def next_version(model: ModelVersion | None) -> str:
    matches = [re.fullmatch(rf"{OWN_VERSION}(\d+)", name) for name in (model.artifacts if model else ())]
    return f"{OWN_VERSION}{max((int(match[1]) for match in matches if match), default=0) + 1}"


def previous_version(model: ModelVersion) -> str | None:
    """What a rollback returns to. Rolling back twice goes back two promotions."""
    stack: list[str] = []
    for step in model.state.activations:
        stack = stack[:-1] if step.kind == "rollback" else [*stack, step.version]
    return stack[-2] if len(stack) > 1 else None


class Change:
    """Edits to one model version, within one transaction."""

    def __init__(self, transaction: Transaction, pipeline: Pipeline, name: str, now: float, announce: Announce) -> None:
        self.transaction, self._pipeline, self._name, self._now, self._announce = (
            transaction,
            pipeline,
            name,
            now,
            announce,
        )
        self._model = pipeline.catalog.versions.get(name)
        self.history = StoredHistory(pipeline.database, transaction)
        """It sees this transaction's own writes."""

    @property
    def model(self) -> ModelVersion:
        return self._model or Catalog().model(self._name)

    @property
    def catalog(self) -> Catalog:
        return changed(self._pipeline.catalog, versions={**self._pipeline.catalog.versions, self._name: self.model})

    def baseline(self, artifact: Artifact, reference: Reference, start_over: bool = False) -> Artifact:
        """Make `artifact` the baseline. If it is already registered, only its reference changes."""
        old = None if start_over else self._model
        if old is None:
            self.transaction.rows("DELETE FROM calibrators WHERE model = $1", self._name)
        elif old.classes != artifact.classes:
            raise CalmonError(
                f"{self._name} already has the classes {','.join(old.classes)[:300]}; use --replace to start over"
            )
        same = [
            a
            for a in (old.artifacts.values() if old else ())
            if (a.parameters, a.policy) == (artifact.parameters, artifact.policy)
        ]
        version = artifact.calibrator_version or (same[-1].calibrator_version if same else next_version(old))
        if old and version in old.artifacts and old.artifacts[version] not in same:
            raise CalmonError(
                f"calibrator {version} exists with other parameters; give a new version, or --replace to start over"
            )
        # Recording a baseline must not undo a repair: it takes over only from another baseline.
        promoted = old is not None and old.active is not old.baseline
        if old and promoted and version not in old.artifacts:
            raise CalmonError(
                f"{old.active.calibrator_version} was promoted and is in service. Take the baseline from its traffic "
                "with --from, or use --replace to drop it and start over"
            )
        state = old.state if old else VersionState(version, (Activation(version, self._now, "baseline"),))
        facts = {name: artifact.evidence[name] for name in ("prior", "tail_classes") if name in artifact.evidence}
        self._model = ModelVersion(
            replace(state, baseline=version, **facts), old.artifacts if old else {}, old.references if old else {}
        )
        self._keep(
            self._model.artifacts.get(version)
            or replace(artifact, calibrator_version=version, created_at=iso(self._now)),
            reference,
        )
        if not promoted and self.model.active.calibrator_version != version:
            self._activate(Activation(version, self._now, "baseline", reason="A new baseline was recorded."))
        if old is None or old.baseline is not self.model.baseline:  # it stands in for each unknown logged version
            self._pipeline.restate(self.transaction, Aggregator(self.catalog, self._pipeline.settings), self._name)
        return self.model.baseline

    def add(self, artifact: Artifact, reference: Reference) -> str:
        """Register a calibrator under the next version, without making it active."""
        if artifact.classes != self.model.classes:
            raise CalmonError(f"the calibrator's classes differ from those of {self._name}")
        version = next_version(self.model)
        self._keep(replace(artifact, calibrator_version=version, created_at=iso(self._now)), reference)
        return version

    def propose(self, version: str, reason: str) -> None:
        self._notify(
            "calibrator_proposed",
            version,
            f"{self._described(version)} is proposed. {reason}",
            f"Review it, then run `calmon calibrators promote {version}`.",
        )

    def promote(self, version: str, reason: str, automatic: bool = False) -> None:
        if self.model.artifact(version) is self.model.active:
            raise CalmonError(f"{version} is already active")
        self._activate(Activation(version, self._now, "promotion", automatic, reason))

    def roll_back(self, reason: str, automatic: bool = False) -> None:
        if not (version := previous_version(self.model)):
            raise CalmonError(f"{self._name} has no earlier calibrator to return to")
        self._activate(Activation(version, self._now, "rollback", automatic, reason))

    def pin(self, pinned: bool) -> None:
        self._stand(pinned=pinned)

    def _activate(self, step: Activation) -> None:
        if self.model.state.pinned:
            raise CalmonError(f"{self._name} is pinned to {self.model.active.calibrator_version}; unpin it first")
        old = self.model.active.calibrator_version
        self._stand(activations=(*self.model.state.activations, step))
        rule = "calibrator_rolled_back" if step.kind == "rollback" else "calibrator_promoted"
        summary = f"{self._described(step.version)} replaces {self._described(old)}. {step.reason}"
        self._notify(
            rule, step.version, summary, "None needed. `calmon calibrators rollback` undoes a promotion.", previous=old
        )

    def _described(self, version: str) -> str:
        artifact = self.model.artifacts[version]
        return f"{version} ({f'T = {artifact.temperature:.3g}' if artifact.temperature else artifact.method})"

    def _notify(self, rule: str, version: str, summary: str, action: str, **more: Any) -> None:
        artifact, coverage = self.model.artifacts[version], self.model.references[version].coverage
        notice = Alert(
            rule=rule,
            model_version=self._name,
            state="notice",
            severity="notice",
            since=iso(self._now),
            summary=f"{summary} Expect coverage of about {coverage:.0%}.",
            action=action,
            dashboard_url=f"/calibrators?{urlencode({'model': self._name})}",
            details={"calibrator_version": version, "temperature": artifact.temperature, "expected_coverage": coverage}
            | more,
        )
        self._announce(self.transaction, notice, self._now)

    def _stand(self, **changes: Any) -> None:
        self._model = changed(self.model, state=replace(self.model.state, **changes))

    def _keep(self, artifact: Artifact, reference: Reference) -> None:
        version, body = artifact.calibrator_version, msgspec.json.encode(reference).decode()
        if version in self.model.artifacts:
            self.transaction.rows(
                "UPDATE calibrators SET reference = $3 WHERE model = $1 AND version = $2", self._name, version, body
            )
        else:
            statement = "INSERT INTO calibrators (model, version, artifact, reference) VALUES ($1, $2, $3, $4)"
            self.transaction.rows(statement, self._name, version, dump_artifact(artifact).decode(), body)
        model = self.model
        self._model = ModelVersion(
            model.state, {**model.artifacts, version: artifact}, {**model.references, version: reference}
        )


class Registry:
    def __init__(self, pipeline: Pipeline, folder: Path | None, announce: Announce) -> None:
        """`folder` is the state folder to publish active calibrators in, if any."""
        self._pipeline, self._folder, self._announce = pipeline, folder, announce
        self.published: dict[str, bytes] = {}
        """Each model version's active artifact, as it is served."""

    @contextmanager
    def change(self, name: str, now: float) -> Iterator[Change]:
        pipeline = self._pipeline
        with pipeline.database.write() as transaction:
            change = Change(transaction, pipeline, name, now, self._announce)
            yield change
            catalog = change.catalog
            transaction.put("standings", {name: model.state for name, model in catalog.versions.items()})
            transaction.callbacks[:0] = [lambda: setattr(pipeline, "catalog", catalog)]
            transaction.after_commit(self.publish)

    def retire(self, name: str, retired: bool) -> None:
        pipeline = self._pipeline
        with pipeline.database.write() as transaction:
            names = pipeline.catalog.retired | {name} if retired else pipeline.catalog.retired - {name}
            transaction.put("retired", names)
            transaction.after_commit(lambda: setattr(pipeline, "catalog", changed(pipeline.catalog, retired=names)))

    def publish(self) -> None:
        with self._pipeline.database.lock:
            self.published = {
                name: dump_artifact(model.active) for name, model in self._pipeline.catalog.versions.items()
            }
            for name, content in self.published.items() if self._folder else ():
                assert self._folder
                path = active_path(self._folder, name)
                if not path.exists() or path.read_bytes() != content:
                    write_atomically(path, content)
