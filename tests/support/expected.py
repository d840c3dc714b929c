"""The hourly figures worked out independently of calmon, in one plain SQL query over the log files."""

import duckdb
import pytest

_QUERY = """
    WITH requests AS (
        SELECT DISTINCT ON (request_id, model_version) *,
            strftime(timestamp::TIMESTAMP, '%Y-%m-%dT%H:00:00Z') AS window_start
        FROM read_json($1) ORDER BY timestamp
    ),
    labels AS (SELECT request_id, arg_max(resolved_intent, timestamp) AS truth FROM read_json($2) GROUP BY request_id),
    joined AS (FROM requests LEFT JOIN labels USING (request_id)),
    gaps AS (
        SELECT window_start, abs(sum(calibrated_top_confidence - (truth = top_intent)::INT)) AS gap, count(*) AS size
        FROM joined WHERE truth IS NOT NULL GROUP BY window_start, least(floor(calibrated_top_confidence * 10), 9)
    )
    FROM (
        SELECT window_start, count(*) AS requests, count(truth) AS labels,
            avg((decision = 'auto_route')::INT) AS coverage, avg((decision = 'clarify')::INT) AS clarification_rate,
            avg((decision = 'fallback')::INT) AS fallback_rate, avg(calibrated_top_confidence) AS avg_top_confidence,
            avg(margin) AS avg_margin
        FROM joined GROUP BY window_start
    )
    LEFT JOIN (SELECT window_start, sum(gap) / sum(size) AS ece_labelled FROM gaps GROUP BY ALL) USING (window_start)
    ORDER BY window_start"""


def expected_hours(folder):
    paths = [str(folder / f"{name}.jsonl") for name in ("inference", "feedback")]
    return duckdb.connect().sql(_QUERY, params=paths).to_arrow_table().to_pylist()


def assert_same_hours(actual, expected):
    assert expected
    assert [row["window_start"] for row in actual] == [row["window_start"] for row in expected]
    for mine, theirs in zip(actual, expected, strict=True):
        assert {name: mine[name] for name in theirs} == pytest.approx(theirs, abs=1e-6)
