"""kafka-python's poll and nothing else. Like the other Kafka peers, it prints the seconds from first to last record."""

import sys
import time

from kafka import KafkaConsumer, TopicPartition

broker, count, topics = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
consumer = KafkaConsumer(
    bootstrap_servers=broker, auto_offset_reset="earliest", max_partition_fetch_bytes=4 << 20, metrics_enabled=False
)
consumer.assign([TopicPartition(topic, number) for topic in topics for number in consumer.partitions_for_topic(topic)])
seen, start = 0, None
while seen < count:
    seen += sum(map(len, consumer.poll(1000, 30_000).values()))
    start = start or (seen and time.perf_counter())
print(time.perf_counter() - start)
consumer.close()
