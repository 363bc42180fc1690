"""Messages between processes: over RabbitMQ, or with no broker by waking threads and polling."""
