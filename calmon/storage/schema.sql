-- Format 1. No table has an index: one would stay in memory for good, and the join does not use it.

-- Small JSON values by name: the format version, Kafka offsets, each model's standing, alert state.
CREATE TABLE documents (name VARCHAR NOT NULL, body VARCHAR NOT NULL);

-- Parsed batches that are durable and acknowledged, but not yet joined.
CREATE TABLE inbox (id BIGINT NOT NULL, batch BLOB NOT NULL);

-- `key` is a hash of the request id and `time` is epoch milliseconds. Each segment field adds a column.
CREATE TABLE requests (
    key UBIGINT NOT NULL, time BIGINT NOT NULL, model VARCHAR NOT NULL, calibrator VARCHAR, top VARCHAR,
    confidence DOUBLE, second VARCHAR, second_confidence DOUBLE, margin DOUBLE, decision TINYINT, threshold DOUBLE,
    logits DOUBLE[], names VARCHAR[]
);

-- The latest label of each request id. `label_time` is epoch microseconds and `received` epoch seconds.
CREATE TABLE labels (
    key UBIGINT NOT NULL, label_time BIGINT, request_id VARCHAR NOT NULL, label VARCHAR NOT NULL, source VARCHAR,
    received BIGINT NOT NULL, matched BOOLEAN NOT NULL
);

-- Rows with the same keys add up. `merged` marks those that compaction wrote.
CREATE TABLE sums (
    hour BIGINT NOT NULL, model VARCHAR NOT NULL, calibrator VARCHAR NOT NULL, field VARCHAR NOT NULL,
    value VARCHAR NOT NULL, cell TINYINT NOT NULL,
    requests DOUBLE, confidence DOUBLE, margins DOUBLE, margin DOUBLE, covered DOUBLE, matched DOUBLE, labels DOUBLE,
    correct DOUBLE, label_confidence DOUBLE, scored DOUBLE, nll DOUBLE, brier DOUBLE,
    merged BOOLEAN NOT NULL DEFAULT false
);

-- What became of the records, by the hour in which they were received. Rows add up.
CREATE TABLE intake (
    hour BIGINT NOT NULL, stream VARCHAR NOT NULL, stored BIGINT, repeated BIGINT, rejected BIGINT, too_late BIGINT,
    empty BIGINT, matched BIGINT, delay_seconds DOUBLE, expired BIGINT
);

CREATE TABLE purged (model VARCHAR NOT NULL, hour BIGINT NOT NULL);
CREATE TABLE vocabulary (field VARCHAR NOT NULL, value VARCHAR NOT NULL);

CREATE SEQUENCE serial;
CREATE TABLE quarantine (
    id BIGINT DEFAULT nextval('serial'), received BIGINT NOT NULL, stream VARCHAR NOT NULL, source VARCHAR NOT NULL,
    position BIGINT NOT NULL, reason VARCHAR NOT NULL, record BLOB NOT NULL, envelope VARCHAR
);

CREATE TABLE calibrators (
    id BIGINT DEFAULT nextval('serial'), model VARCHAR NOT NULL, version VARCHAR NOT NULL, artifact VARCHAR NOT NULL,
    reference VARCHAR NOT NULL
);
CREATE TABLE runs (id BIGINT DEFAULT nextval('serial'), model VARCHAR NOT NULL, time DOUBLE NOT NULL, body VARCHAR NOT NULL);

-- Each time that an alert fired or resolved, and each notice.
CREATE TABLE events (
    id BIGINT DEFAULT nextval('serial'), time DOUBLE NOT NULL, key VARCHAR NOT NULL, model VARCHAR NOT NULL,
    state VARCHAR NOT NULL, body VARCHAR NOT NULL
);
CREATE TABLE outbox (
    id BIGINT DEFAULT nextval('serial'), receiver VARCHAR NOT NULL, key VARCHAR NOT NULL, time DOUBLE NOT NULL,
    body VARCHAR NOT NULL
);

-- What each hourly record on the Kafka topic said, so that a restated hour is sent again.
CREATE TABLE published (model VARCHAR NOT NULL, hour BIGINT NOT NULL, fingerprint VARCHAR NOT NULL);
