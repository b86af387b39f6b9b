"""The one training loop and all that it needs. It runs inside a worker."""
