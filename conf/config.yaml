# Any key can be set on the command line: python train.py loader=gpu_decode optim.lr=0.05
defaults:
  - hydra/settings@_global_.hydra  # Hydra makes no folders of its own
  - _self_
  - augment: crop  # how samples are cropped and normalised
  - data: demo  # where they come from
  - loader: auto  # how they reach the device; it changes the speed, and pixels only by rounding
  - model: small  # what learns from them
  - optim: sgd  # and how
  - task: auto  # the loss and the scores
  - experiment: null  # a recipe: it sets several of these at once
  - override hydra/job_logging: none  # it writes no log files
  - override hydra/hydra_logging: none

mode: train  # train; check the data's files; or, with trained weights: eval, predict or export
weights: null  # a checkpoint to start from, or for those three to use
run_dir: null  # a new folder under runs/ by default; if it holds a checkpoint, the run continues
accept_changed_data: false  # continue a run although files have been added, removed or changed since

epochs: 10  # passes over the training set
max_steps: null  # stop at this step, validate and save; the schedule stays the same
validate_every: null  # steps between validations; by default, one follows each epoch
patience: null  # stop once this many epochs have not improved the monitored score
batch_size: 64  # global: the ranks share it
accumulate: 1  # passes that each rank splits its share into, to save memory
image_size: null  # a crop's side, or [H,W]; by default, the pretrained weights' or data.image_size
val_image_size: null  # the same for validation; by default, image_size
image_size_schedule: null  # other training sizes, each from an epoch on: [[0,128],[20,176]]
seed: 0  # decides the order, the crops, the first weights and dropout
label_smoothing: 0.0  # from 0 to 1
balance: null  # for rare classes: loss weights them more, and sampling draws them more often
sampler: null  # a torch Sampler that orders the training set: +sampler._target_=... and its arguments
monitor: null  # the score that picks best.pt, such as f1 or loss; by default top1, map or loss
monitor_mode: null  # min or max: which is better, for a monitor that is a score of your own
clip_grad: null  # the largest norm that the gradient may have
decay_norms_and_biases: true  # false spares them optim.weight_decay
head_lr_scale: 1.0  # the head's learning rate, as a multiple of optim.lr
layer_decay: 1.0  # each layer's rate is this share of the next one's; auto suits it to the model
ema_decay: null  # score a moving average of the weights, which keeps this share at each step
freeze_backbone: false  # train only the head
sync_batchnorm: false  # batch norm over the batches of all ranks

data:  # beside the keys in conf/data/
  max_side: null  # shrink larger images to this longer side as they are decoded; auto: 2.5 crops
  background: auto  # [R, G, B] behind transparent pixels, or null to drop the alpha; auto: white
  max_value: null  # the value that becomes white in files of over 8 bits, such as 4095 for 12
  max_skipped: 0.5  # with on_error=skip, stop once more than this share cannot be read

augment:  # beside the crops in conf/augment/. See docs/augmentation.md
  mean: null  # per channel, from 0 to 1; by default the pretrained weights', or ImageNet's
  std: null  # likewise: a pixel becomes (pixel - mean) / std
  interpolation: null  # bilinear or bicubic; by default the pretrained weights', or bilinear
  min_area: 0.08  # the least share of an image that a random crop takes
  val_fraction: null  # the validation crop's share: by default the pretrained weights', or 224 of 256
  views: null  # several crops of each training image: a number, or a list of the keys of each
  transform: null  # your own, for each decoded image: {_target_: ..., ARGUMENT: ...}
  vflip: 0.0  # the chance that an image is turned upside down
  quarter_turns: false  # turn each image by 0, 90, 180 or 270 degrees
  rotate: 0.0  # turn it by up to this many degrees, either way
  jitter: 0.0  # colour jitter: one strength for the first three of [brightness,contrast,saturation,hue]
  jitter_chance: 1.0  # the chance that an image gets it
  gray: 0.0  # the chance that it loses its colour
  blur: 0.0  # the chance that it is blurred
  solarize: 0.0  # the chance that its bright levels are inverted
  pad: 0  # pad-and-crop: shift each image by up to this many pixels
  trivial: false  # TrivialAugment: one random operation for each image
  erase: 0.0  # the chance that a random box is erased
  mixup: 0.0  # blend pairs of images. This is the alpha of the shares' distribution; 0 is off
  cutmix: 0.0  # swap boxes between them, likewise. With both on, a sample gets one or the other
  model: null  # a frozen network that follows: see conf/augment/model.yaml

predict:  # for mode=predict and mode=eval
  top_k: 1  # classes to list for each image
  probabilities: false  # add a column for every class
  embeddings: false  # write embeddings.npy: what the head gets, for each row of predictions.csv
  flip: false  # average the outputs for each image and for its mirror image

export:
  formats: [pt2]  # any of pt2, onnx and safetensors

scheduler: null  # one of PyTorch's, in place of schedule: +scheduler._target_=... and its arguments
schedule:
  warmup_epochs: 0.5  # the learning rate rises linearly for this long
  decay: cosine  # then it falls: cosine or linear (to zero), or step
  step_epochs: 30  # with decay=step: every this many epochs,
  step_factor: 0.1  # multiply it by this

nproc: null  # ranks to spawn: one per visible GPU by default, else one; torchrun overrides it
device: auto  # auto, cuda or cpu
backend: auto  # auto (NCCL on GPUs, gloo on CPUs), or gloo, with which ranks may share a GPU
precision: auto  # auto (bf16 on a recent GPU, fp16 on an older one, fp32 on a CPU), or one of those
channels_last: true  # the memory layout that tensor cores prefer
compile: auto  # torch.compile the model: true, false, or auto, if the run is long enough to repay it
cuda_graph: auto  # auto replays the model's two passes; true the whole step, freezing its Python
deterministic: false  # repeatable to the bit on a GPU, and slower
start_method: null  # of worker processes: fork (the default on Linux), forkserver or spawn
stall_timeout: 600  # seconds that a loader or a collective may hang, before the run ends

log_every: 50  # steps; each time, the host waits for the GPU to catch up
report: true  # write report.html, after training and after mode=eval
profile: false  # write trace.json, a torch.profiler trace of a few steps
checkpoint_every: 1000  # steps; there is also one after each validation
