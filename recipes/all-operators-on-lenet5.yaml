# Which of all the operators beat the four baselines on LeNet-5 and CIFAR-10?
# Needs the package in plugins/wavelets. `spp` and `identity` belong to a head: see all-heads-on-lenet5.
dataset: cifar10
architecture: lenet5
pool: {size: 2}
operators:
  - alpha
  - {name: alpha, learnable: true}
  - min
  - median
  - rank-weighted
  - lp
  - gem
  - lse
  - softpool
  - adapool
  - detail-preserving
  - gated
  - lip
  - universal
  - stochastic
  - s3pool
  - fractional-max
  - blur
  - max-blur
  - spectral
  - wavelet
  - multi-wavelet
tune: {learning_rate: [0.0015, 0.003, 0.006]}
training: {epochs: 10, batch_size: 64, optimizer: adam, schedule: cosine}
