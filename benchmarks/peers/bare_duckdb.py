"""Load, join and group, with no checks. Arguments: the folder of logs, and a database file or :memory:."""

import sys

import duckdb

connection = duckdb.connect(sys.argv[2])
connection.execute("SET enable_progress_bar = false")
for name in ("inference", "feedback"):
    connection.execute(f"CREATE TABLE {name} AS FROM read_json($1)", [f"{sys.argv[1]}/{name}.jsonl"])
query = """
    SELECT date_trunc('hour', i.timestamp::TIMESTAMP), least(floor(calibrated_top_confidence * 10), 9), decision,
        count(*), sum(calibrated_top_confidence), sum(margin), count(resolved_intent),
        count_if(top_intent = resolved_intent)
    FROM inference i LEFT JOIN feedback USING (request_id) GROUP BY ALL"""
print(sum(row[3] for row in connection.execute(query).fetchall()))
connection.close()
