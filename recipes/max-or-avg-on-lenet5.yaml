# Max or average pooling in LeNet-5, over Zafar et al.'s grid of 72 settings for each dataset?
dataset: [mnist, cifar10, cifar100]
architecture: {name: lenet5, dropout: [0, 0.1, 0.2, 0.3, 0.4, 0.5]}
operators: [avg]
baselines: [max]
seeds: 3
split: {method: random, test: 0.2}
training:
  optimizer: sgd
  batch_size: [32, 64, 128, 256]
  learning_rate: [0.01, 0.001, 0.0001]
  epochs: 50
  early_stopping: 5
  monitor: loss
