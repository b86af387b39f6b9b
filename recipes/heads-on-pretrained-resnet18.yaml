# On a frozen, pretrained ResNet-18, does any head beat the four baselines for skin lesions?
# Needs the extra `timm`. Point it at folders named benign and malignant: --set dataset.path=DIR
dataset: {name: image-folder, path: skin, size: 224}
architecture: {name: timm, model: resnet18.a1_in1k, pretrained: true, freeze: true}
pool: {sites: head}
operators: [gem, lse, avg-max, mean-std, gated-attention, simpool]
seeds: 6
training: {epochs: 10, batch_size: 32, optimizer: adam, learning_rate: 0.001}
