# unet for your own data. lraspp for the demo's, since that needs no extra and no download.
# A key that is not null goes to the model that is chosen.
_target_: null  # your own code, which then gets the keys of lraspp
name: null  # one of torchvision's models, which chooses lraspp for any data
decoder: null  # this or the next chooses unet for any data
encoder: null  # see unet.yaml
pretrained: null  # by default true for unet, and false for lraspp
