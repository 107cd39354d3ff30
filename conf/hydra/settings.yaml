# Feedline makes the run folder itself, so that all ranks agree on it.
output_subdir: null  # no .hydra/ folder
run:
  dir: .  # no outputs/ folder
sweep:
  dir: runs  # a sweep's command replaces this, so that no multirun.yaml is left
  subdir: .  # and no folder per job
help:
  header: "Feedline: one training loop, any loader, the same batches."
  footer: |
    The files in conf/ explain each key. Sweep with -m: python train.py -m loader=naive,pinned
    To find out why a script of your own is slow: feedline doctor --help
