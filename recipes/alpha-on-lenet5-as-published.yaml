# Does under-training explain the low figures published for alpha on LeNet-5?
# Saubari et al.'s text taken at its word: the last site only, an output size, and a learning rate of 0.000001.
dataset: [mnist, cifar10]
architecture: lenet5
pool: {sites: last, output_size: [2, 3, 4]}
operators:
  - name: alpha
    alpha: [0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
seeds: 6
training: {epochs: 50, batch_size: 16, optimizer: adam, learning_rate: 0.000001, early_stopping: 5, schedule: plateau}
