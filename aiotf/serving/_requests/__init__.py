"""What REST and gRPC have in common: limits, statuses, metadata, and the meaning of Classify and Regress."""
