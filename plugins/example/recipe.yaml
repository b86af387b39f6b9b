name: specks
dataset: specks
architecture: tiny-cnn
operators: [mean-spread]
baselines: [max, avg]
stopping: {max_seeds: 6}
training: {epochs: 8, learning_rate: 0.01}
