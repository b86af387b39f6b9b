# Does spatial pooling at ResNet-18's head do worse than its global average?
# The published head is avg with output_size 1.
dataset: [mnist, cifar10]
architecture: {name: resnet18, small_images: true, input_size: 32}
pool: {sites: head, output_size: [1, 2]}
operators:
  - name: alpha
    alpha: [0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]
seeds: 6
training: {epochs: 50, batch_size: 16, optimizer: adam, learning_rate: 0.001, early_stopping: 5, schedule: plateau}
