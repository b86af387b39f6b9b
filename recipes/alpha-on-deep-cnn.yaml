# Does alpha matter in a deeper network, at the head alone or in the blocks too?
# The paper's 4×4 output on a 4×4 map cannot tell operators apart, so the head here is one 4×4 window.
dataset: [mnist, cifar10]
architecture: {name: deep-cnn, input_size: 32}
pool:
  - {sites: head, size: 4}
  - {sites: all, size: 2, output_size: 1}
operators:
  - name: alpha
    alpha: [0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
seeds: 6
training: {epochs: 50, batch_size: 16, optimizer: adam, learning_rate: [0.000001, 0.001], early_stopping: 5, schedule: plateau}
