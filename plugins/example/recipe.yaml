name: specks
dataset: specks
architecture: tiny-cnn
operators: [mean-spread]
baselines: [max, avg]
seeds: 4
training: {epochs: 8, learning_rate: 0.01}
