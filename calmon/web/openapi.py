"""The OpenAPI description, generated from the operations and the record types."""

import inspect
import re
from importlib.metadata import version
from typing import Any

import msgspec

from calmon.app.operations import OPERATIONS
from calmon.schemas.artifact import Artifact
from calmon.schemas.records import Feedback, Inference


class Failure(msgspec.Struct):
    error: str


class Reject(msgspec.Struct):
    line: int
    reason: str


class Receipt(msgspec.Struct):
    """`errors` lists the first 20 rejects. Repeats are accepted, and counted once."""

    accepted: int
    rejected: int
    errors: list[Reject]


def description() -> dict[str, Any]:
    components: dict[str, Any] = {}

    def schema(kind: Any) -> dict[str, Any]:
        (found,), named = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        components.update(named)
        return found

    def content(kind: Any, media: str = "application/json") -> dict[str, Any]:
        return {"application/octet-stream": {}} if kind is bytes else {media: {"schema": schema(kind)}}

    def entry(summary: str, result: Any, **more: Any) -> dict[str, Any]:
        failure = {
            "description": "400 bad request, 401 or 403 token, 404 not found, 413 too large, 503 try again",
            "content": content(Failure),
        }
        responses = {"200": {"description": "Done", "content": content(result)}, "default": failure} | more.pop(
            "responses", {}
        )
        return {"summary": summary, "responses": responses} | more

    paths: dict[str, dict[str, Any]] = {}
    for path, record in (("/v1/inferences", Inference), ("/v1/feedback", Feedback)):
        body = {"required": True, "content": content(record, "application/x-ndjson")}
        unusable = {"422": {"description": "Every record was rejected", "content": content(Receipt)}}
        paths[path] = {
            "post": entry(
                "Store JSON Lines. The answer comes once they are durable.",
                Receipt,
                requestBody=body,
                responses=unusable,
            )
        }
    name = [{"name": "model_version", "in": "path", "required": True, "schema": {"type": "string"}}]
    unchanged = {"304": {"description": "If-None-Match holds the current ETag"}}
    paths["/v1/calibrators/{model_version}/active"] = {
        "get": entry("The calibrator that routers should use.", Artifact, parameters=name, responses=unchanged)
    }
    paths["/healthz"] = {"get": entry("200 while the process answers.", dict[str, bool], security=[])}
    paths["/readyz"] = {"get": entry("200, or 503 with the parts that are failing.", dict[str, Any], security=[])}
    paths["/metrics"] = {
        "get": {
            "summary": "Prometheus metrics.",
            "responses": {"200": {"description": "Done", "content": {"text/plain": {}}}},
        }
    }
    for operation in OPERATIONS.values():
        if operation.access != "local":
            schema(operation.parameters)
            fields, in_path = components.pop(operation.parameters.__name__), re.findall(r"\{(\w+)}", operation.path)
            as_parameters = list(fields["properties"]) if operation.method == "GET" else in_path
            more: dict[str, Any] = {
                "operationId": operation.function.__name__,
                "parameters": [
                    {
                        "name": key,
                        "in": "path" if key in in_path else "query",
                        "required": key in fields["required"],
                        "schema": fields["properties"].pop(key),
                    }
                    for key in as_parameters
                ],
            }
            if fields["properties"]:
                more["requestBody"] = {"content": {"application/json": {"schema": fields}}}
            result = inspect.signature(operation.function).return_annotation
            paths.setdefault(operation.path, {})[operation.method.lower()] = entry(
                inspect.getdoc(operation.function) or "", result, **more
            )
    token = {
        "type": "http",
        "scheme": "bearer",
        "description": "GET takes the read token, or none on loopback. All else takes the write token.",
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "calmon", "version": version("calmon")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {"schemas": components, "securitySchemes": {"token": token}},
    }
