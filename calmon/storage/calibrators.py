"""The catalog: each model version's calibrators, their references, and which one is active."""

import msgspec

from calmon.data.catalog import Catalog, ModelVersion, Reference, VersionState
from calmon.schemas.artifact import Artifact, dump_artifact, load_artifact
from calmon.storage.documents import Document
from calmon.storage.session import Reader, Session

_STATES = Document("standings", dict[str, VersionState], dict)
_RETIRED = Document("retired", frozenset[str], frozenset)


def read_catalog(reader: Reader) -> Catalog:
    """All that is stored of every model version that has a baseline."""
    versions = {name: ModelVersion(state, {}, {}) for name, state in _STATES.read(reader).items()}
    statement = "SELECT model_version, version, artifact, reference FROM calibrators ORDER BY id"
    for name, calibrator, artifact, reference in reader.rows(statement):
        versions[name].artifacts[calibrator] = load_artifact(artifact.encode())
        versions[name].references[calibrator] = msgspec.json.decode(reference, type=Reference)
    return Catalog(versions, _RETIRED.read(reader))


def write_states(session: Session, catalog: Catalog) -> None:
    """Store the parts of the catalog that change: each version's state, and which versions are retired."""
    _STATES.write(session, {name: model.state for name, model in catalog.versions.items()})
    _RETIRED.write(session, catalog.retired)


def add(session: Session, artifact: Artifact, reference: Reference) -> None:
    """Store a new calibrator."""
    statement = "INSERT INTO calibrators (model_version, version, artifact, reference) VALUES ($1, $2, $3, $4)"
    documents = (dump_artifact(artifact).decode(), msgspec.json.encode(reference).decode())
    session.run(statement, artifact.model_version, artifact.calibrator_version, *documents)


def replace_reference(session: Session, artifact: Artifact, reference: Reference) -> None:
    """Change what good traffic looks like under a stored calibrator."""
    statement = "UPDATE calibrators SET reference = $3 WHERE model_version = $1 AND version = $2"
    session.run(statement, artifact.model_version, artifact.calibrator_version, msgspec.json.encode(reference).decode())


def delete_all(session: Session, model_version: str) -> None:
    """Delete a model version's calibrators."""
    session.run("DELETE FROM calibrators WHERE model_version = $1", model_version)
