# For segmentation. It needs the extra: pip install segmentation-models-pytorch
_target_: feedline.models.from_smp.create
decoder: unet  # or unetplusplus, fpn, deeplabv3plus, upernet, segformer, linknet and their like
encoder: resnet50.a1_in1k  # timm's name for it, and for its weights
pretrained: true  # start the encoder from timm's weights, downloaded on first use
static: null  # whether cuda_graph=auto may skip its Python; by default, only libraries' code
