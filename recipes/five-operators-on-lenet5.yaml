# How do the five standard operators rank on LeNet-5, with windows of 2, 3 and 4?
dataset: [mnist, cifar10]
architecture: lenet5
pool: {size: [2, 3, 4]}
operators: [alpha]
seeds: 3
training: {epochs: 15, batch_size: 16, optimizer: adam, learning_rate: 0.001, early_stopping: 3}
