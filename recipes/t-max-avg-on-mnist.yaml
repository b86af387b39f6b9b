# At its authors' best settings for MNIST, does T-Max-Avg beat max, avg and Avg-TopK?
# The settings are second-hand, and sources disagree on the condition, so both readings are candidates.
dataset: mnist
architecture: lenet5
pool: {size: 3}
operators:
  - {name: t-max-avg, k: 3, threshold: 0.8, condition: max}
  - {name: t-max-avg, k: 3, threshold: 0.8, condition: all}
baselines: [max, avg, {name: avg-topk, k: 3}]
seeds: 6
training: {epochs: 3, batch_size: 64, optimizer: adam, learning_rate: 0.003, schedule: cosine}
