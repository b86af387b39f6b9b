# Does the enhanced CNN reach its published 84.95% on CIFAR-10?
# As in the paper, it trains on all 50,000 images, and the last epoch's weights are tested.
dataset: cifar10
architecture: enhanced-cnn
operators: [max]
baselines: []
seeds: 3
validation: 0
normalize: symmetric
augment: {flip: true, crop: 4}
training: {epochs: 10, batch_size: 64, optimizer: adam, learning_rate: 0.001}
