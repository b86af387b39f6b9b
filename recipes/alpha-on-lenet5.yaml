# Does any alpha beat the baselines on LeNet-5, when all are trained alike?
# Saubari et al.'s study with a usual learning rate, and with windows of 2, 3 and 4 at both sites.
dataset: [mnist, cifar10]
architecture: lenet5
pool: {size: [2, 3, 4]}
operators:
  - name: alpha
    alpha: [0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
seeds: 6
training: {epochs: 50, batch_size: 16, optimizer: adam, learning_rate: 0.001, early_stopping: 5, schedule: plateau}
