"""The one training loop and all that it needs: batches, optimisers, checkpoints and scoring. It runs in a worker."""
