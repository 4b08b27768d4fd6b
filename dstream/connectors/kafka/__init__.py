"""Kafka, through confluent-kafka: a source of fixed offset ranges, and a sink for committed rows."""
