# bench.py takes every key of config.yaml, and these.
defaults:
  - config
  - _self_

# By default: imagefolder, timm, dali (if installed) and every file in conf/loader/.
# An entry may set keys: 'loaders=[pinned,{name:cached,budget_gb:8}]'
loaders: null
steps: 64  # in each timed repeat; a multiple of the workers, which deliver in rounds
repeats: 3  # one after another, without stopping the loader
warmup_steps: 16  # untimed, before them; a loader with a cache gets a whole epoch more
alone_steps: 64  # in each repeat of the loader alone, with no training; 0 leaves that out
longest_s: 30  # on one rank, any of those stretches ends early once it has taken this long
engines: true  # false imitates a GPU without JPEG engines
latency_ms: 0  # added to the opening of each file in data.root, to imitate network storage
