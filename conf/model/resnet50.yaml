_target_: feedline.models.from_timm.create
name: resnet50  # timm's name for it
pretrained: false  # start from timm's weights, downloaded on first use
static: true  # it runs the same kernels at every step, so cuda_graph=auto records it
