# Which operator best withstands input noise and small shifts?
dataset: [mnist, cifar10]
architecture: lenet5
operators: [alpha]
evaluation: {noise: 0.1, shift: 2}
metric: noisy_accuracy
