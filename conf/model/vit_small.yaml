_target_: feedline.models.from_timm.create
name: vit_small_patch16_224.augreg_in21k_ft_in1k  # timm's name for it, and for its weights
pretrained: false  # start from timm's weights, downloaded on first use
static: null  # whether cuda_graph=auto may skip its Python; by default, only libraries' code
