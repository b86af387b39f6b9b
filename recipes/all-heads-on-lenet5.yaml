# Before LeNet-5's classifier, do flattening or a spatial pyramid beat global pooling?
dataset: cifar10
architecture: lenet5
pool: {sites: head, output_size: 1}
operators: [identity, spp]
seeds: 5
training: {epochs: 10, batch_size: 64, optimizer: adam, learning_rate: 0.002}
