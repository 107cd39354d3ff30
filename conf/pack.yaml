# pack.py reads the data.* keys, as train.py does, and these.
defaults:
  - config
  - _self_
  - override data: folder

out: null  # the folder to create; with data=shards and none, they only get an index
shard_mb: 1000  # a shard is closed once it passes this size
device: cpu  # packing needs no GPU
