# Any of timm's models: model=timm model.name=convnext_tiny
_target_: feedline.models.from_timm.create
name: ???  # one of timm.list_models()
pretrained: false  # start from timm's weights, downloaded on first use
