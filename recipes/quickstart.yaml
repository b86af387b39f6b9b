# Does alpha pooling beat the four baselines? A first study, with nothing to download.
dataset: digits
architecture: lenet5
operators: [alpha]
seeds: 6
training: {epochs: 6, batch_size: 16, learning_rate: 0.002}
