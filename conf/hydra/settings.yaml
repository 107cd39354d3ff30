# Feedline makes the run folder itself, so that all ranks agree on it. A dot leaves a folder's name
# to run_dir and to Feedline. Any other value is obeyed.
output_subdir: null  # no .hydra/ folder
run:
  dir: .
sweep:
  dir: .
  subdir: .
callbacks:
  feedline:  # names the folders, and gathers a sweep's results
    _target_: feedline.jobs.Jobs
help:
  header: "Feedline: one training loop, any loader, the same batches."
  footer: |
    The files in conf/ explain each key. Sweep with -m: python train.py -m loader=naive,pinned
    To find out why a script of your own is slow: feedline doctor --help
