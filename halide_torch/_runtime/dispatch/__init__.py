"""What torch sees of an operator: its ops, derivatives, batching and sharding."""
