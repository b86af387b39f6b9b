# For skin lesions, is a global-average head better than flattening?
# Fauzi and Nagalay's study. Point it at folders named benign and malignant: --set dataset.path=DIR
dataset: {name: image-folder, path: skin, size: 256}
architecture: skin-cnn
pool: {sites: head, output_size: 1}
operators: [avg]
baselines: [identity]
seeds: 1
split: {method: k-fold, folds: 5}
augment: {rotate: 10, shift: 0.1}
training:
  epochs: 50
  batch_size: 32
  optimizer: adam
  learning_rate: 0.001
  class_weights: balanced
  l2: {layer: dense1, weight: 0.01}
evaluation: {positive_class: malignant}
