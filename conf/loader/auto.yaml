# Times the candidates on this machine, data and model, and trains with the best.
candidates: [resident, cached, gpu_decode, gpu_preprocess, prefetch]  # tried in this order
workers: null  # by default, the trial chooses
seconds: 20  # no candidate starts after this long
