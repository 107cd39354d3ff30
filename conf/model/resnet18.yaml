_target_: feedline.models.from_timm.create
name: resnet18  # timm's name for it
pretrained: false  # start from timm's weights, downloaded on first use
static: null  # whether cuda_graph=auto may skip its Python; by default, only libraries' code
