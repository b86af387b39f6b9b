# At which of the three max pools of torchvision's SqueezeNet does softpool help?
# Each site is tried alone, and then all three; the head keeps its average.
dataset: cifar10
architecture: {name: torchvision, model: squeezenet1_1, input_size: 64}
pool: {sites: [features.2, features.5, features.8]}
operators:
  - {name: per-site, sites: {features.2: softpool}}
  - {name: per-site, sites: {features.5: softpool}}
  - {name: per-site, sites: {features.8: softpool}}
  - softpool
normalize: channel
seeds: 6
training: {epochs: 10, batch_size: 64, optimizer: adam, learning_rate: 0.0003}
