# On a frozen DINOv2, does pooling the patch tokens beat the class token?
# Needs the extra `timm`. The features of these 6,000 images take 2.4 GB.
dataset: cifar10
split: {subset: 4000, test_subset: 2000}
architecture: {name: timm, model: vit_small_patch14_dinov2.lvd142m, pretrained: true, freeze: true, input_size: 224}
pool: {sites: head}
operators: [attention, simpool, efficient-probing]
baselines: [class-token, max, avg, avg-topk, t-max-avg]
seeds: 6
training: {epochs: 10, batch_size: 64, optimizer: adamw, learning_rate: 0.001, schedule: cosine}
