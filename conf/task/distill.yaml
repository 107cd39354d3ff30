# Classification, learned from the labels and from a frozen teacher's outputs.
_target_: feedline.tasks.distill.Distill
teacher: resnet50.a1_in1k  # one of timm's pretrained models, or a run of your own: RUN/best.pt
teacher_size: null  # at which it sees the student's crop; by default, the size that it was trained at
trust: []  # for a run whose code conf/ does not name: that _target_, as my_file.Net, or a list of them
temperature: 2.0  # both models' outputs are divided by this, which shows the unlikely classes too
share: 0.5  # of the loss that comes from the teacher; the rest comes from the labels
label_smoothing: ${label_smoothing}  # see config.yaml
