# What do BatchNorm, dropout and the third block each add to the enhanced CNN?
dataset: cifar10
architecture:
  - enhanced-cnn
  - {name: enhanced-cnn, batch_norm: false}
  - {name: enhanced-cnn, dropout: 0}
  - {name: enhanced-cnn, blocks: 2}
operators: [max]
baselines: []
seeds: 3
validation: 0
normalize: symmetric
augment: {flip: true, crop: 4}
training: {epochs: 10, batch_size: 64, optimizer: adam, learning_rate: 0.001}
