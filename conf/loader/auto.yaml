# cached if the decoded images fit in memory; or else gpu_decode on a GPU, and pinned on a CPU.
_target_: null  # feedline/data/feed.py chooses, once it has seen the data
workers: null  # cores per rank; by default all, up to 16
