"""Sources that have no end: a folder that grows, and Kafka."""
