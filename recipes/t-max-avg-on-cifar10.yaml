# At its authors' best settings for CIFAR-10, does T-Max-Avg beat max, avg and Avg-TopK?
# The settings are second-hand, and sources disagree on the condition, so both readings are candidates.
dataset: cifar10
architecture: lenet5
pool: {size: 4}
operators:
  - {name: t-max-avg, k: 6, threshold: 0.7, condition: max}
  - {name: t-max-avg, k: 6, threshold: 0.7, condition: all}
baselines: [max, avg, {name: avg-topk, k: 6}]
seeds: 6
training: {epochs: 6, batch_size: 64, optimizer: adam, learning_rate: 0.003, schedule: cosine}
