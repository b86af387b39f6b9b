# At its author's settings, does Avg-TopK beat max pooling on CIFAR-10 by the claimed 6.28%?
# The window and K are the defaults of the author's code.
dataset: cifar10
architecture: lenet5
pool: {size: 3}
operators: [{name: avg-topk, k: 5}]
baselines: [max, avg]
seeds: 6
training: {epochs: 6, batch_size: 64, optimizer: adam, learning_rate: 0.003, schedule: cosine}
