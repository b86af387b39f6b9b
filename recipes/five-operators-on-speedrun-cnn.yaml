# Which of the five standard operators is best in a modern network? Meant for a GPU.
dataset: cifar10
architecture: speedrun-cnn
pool: {sites: [pool1, pool2, pool3]}
operators: [alpha]
seeds: 6
validation: 0
normalize: channel
augment: {flip: true, crop: 2}
training:
  epochs: 16
  batch_size: 500
  optimizer: sgd
  learning_rate: 0.75
  momentum: 0.85
  nesterov: true
  weight_decay: 0.0013
  schedule: one-cycle
  label_smoothing: 0.2
  precision: mixed
