# On a frozen, pretrained ResNet-18, does any head beat the four baselines for skin lesions?
# Needs the extra `timm`. Point it at folders named benign and malignant: --set dataset.path=DIR
dataset: {name: image-folder, path: skin, size: 224}
split: {method: random, test: 0.5}  # a few thousand images leave most verdicts open unless many of them are tested
validation: 0.2
architecture: {name: timm, model: resnet18.a1_in1k, pretrained: true, freeze: true}
pool: {sites: head}
operators: [gem, lse, avg-max, mean-std, spp, identity, gated-attention, attention, simpool, efficient-probing]
tune: {learning_rate: [0.0003, 0.001, 0.003, 0.01, 0.03], seeds: 1}
margin: 0.02
training: {epochs: 8, batch_size: 32, optimizer: adam, schedule: cosine}
