# On a frozen DINOv2, does pooling the patch tokens beat the class token?
# Needs the extra `timm`. The features of these 4,500 images take 1.8 GB.
dataset: cifar10
split: {subset: 2000, test_subset: 2500}
validation: 0.2
architecture: {name: timm, model: vit_small_patch14_dinov2.lvd142m, pretrained: true, freeze: true, input_size: 224}
pool: {sites: head}
operators: [gem, lse, avg-max, mean-std, spp, identity, gated-attention, attention, simpool, efficient-probing]
baselines: [class-token, max, avg, avg-topk, t-max-avg]
tune: {learning_rate: [0.0003, 0.001, 0.003, 0.01], seeds: 1}
margin: 0.02
training: {epochs: 4, batch_size: 32, optimizer: adamw, schedule: cosine}
