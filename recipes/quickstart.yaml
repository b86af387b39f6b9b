# Does alpha pooling beat the four baselines? A first study, with nothing to download.
dataset: digits
architecture: lenet5
operators: [alpha]
split: {test: 0.5}  # a verdict needs test images as well as seeds, and there are only 1,797 digits
margin: 0.03  # differences within 3 points of accuracy count as equivalent
training: {epochs: 6, batch_size: 16, learning_rate: 0.003}
