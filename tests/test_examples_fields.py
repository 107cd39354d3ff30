"""The examples with captions and boxes equal plain PyTorch, resume exactly, and use two ranks."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from running import all_batches, assert_same_weights, command, summary, weights
from test_editing import STEADY, training_batches
from test_examples import CONF, first_network, trained
from test_methods import descend

from examples import clip
from feedline.training import ranks

SGD = "optim=sgd", "optim.lr=0.02", "optim.momentum=0", "optim.weight_decay=0", *STEADY
PLAIN = CONF, *SGD, "device=cpu", "loader=pinned", "loader.workers=0", "epochs=2"


def test_clip():
    Path("set").mkdir()
    clip.write_shapes(Path("set"), 60)
    keys = *PLAIN, "experiment=clip", "data.root=set", "data.index_dir=null", "data.holdout=0.2"
    folder = trained(keys := (*keys, "batch_size=12", "image_size=16", "task.vocabulary=64"))
    torch.manual_seed(1)
    words, log_scale = clip.Words(64, 64), torch.tensor(math.log(1 / 0.07), requires_grad=True)
    network = first_network(64)
    optimizer = torch.optim.SGD([*network.parameters(), *words.parameters(), log_scale], 0.02)

    def likeness(images, captions):
        return F.cosine_similarity(network(images)[:, None], words(captions), dim=2)

    for batch in training_batches(*keys):
        logits, pairs = log_scale.exp() * likeness(batch.images, batch["txt"]), torch.arange(12)
        descend(optimizer, (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2)
    torch.testing.assert_close(weights(folder), network.state_dict(), atol=1e-4, rtol=0)
    val = all_batches(*keys)[-1]
    captions = sorted(set(val["txt"]))
    nearest = likeness(val.images, captions).topk(5).indices
    hits = [captions.index(own) in row for own, row in zip(val["txt"], nearest)]
    assert summary(folder)["val"]["recall_at_5"] == pytest.approx(100 * sum(hits) / 12)
    command(*keys, "nproc=2", "run_dir=two")
    assert_same_weights("two", folder, 1e-4)


def test_detection():
    coco = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    from examples import detection

    Path("set").mkdir()
    detection.write_shapes(Path("set"), (12, 4))
    keys = *PLAIN, "experiment=detection", "data.root=set", "batch_size=4", "image_size=32"
    keys += "val_image_size=[80,96]", "channels_last=false", "model.box_batch_size_per_image=8"
    folder = trained(keys)
    torch.manual_seed(0)
    limits = {"rpn_post_nms_top_n_train": 64, "rpn_post_nms_top_n_test": 64}
    network = detection.create(3, 3, "resnet18", False, box_batch_size_per_image=8, **limits)
    optimizer = torch.optim.SGD(network.parameters(), 0.02)
    for step, batch in enumerate(training_batches(*keys), 1):
        ranks.seed_step(0, step, torch.device("cpu"))  # the detector samples its proposals
        targets = [{"boxes": b, "labels": k} for b, k in zip(batch["boxes"], batch["labels"])]
        descend(optimizer, sum(network(list(batch.images), targets).values()))
    torch.testing.assert_close(weights(folder), network.state_dict(), atol=1e-4, rtol=0)

    # Validation keeps the images' size, so COCO's own code can score against the file itself.
    truth, found = coco.COCO(), []
    truth.dataset = json.loads(Path("set/val/annotations.json").read_text()) | {"info": {}}
    for each in truth.dataset["annotations"]:
        each.update(iscrowd=0, area=math.prod(each["bbox"][2:]))
    truth.createIndex()
    for number, said in enumerate(network.eval()(list(all_batches(*keys)[-1].images))):
        for (x, y, u, v), label, score in zip(*(each.tolist() for each in said.values())):
            box = {"bbox": [x, y, u - x, v - y], "score": score}
            found.append({"image_id": number, "category_id": 2 - label, **box})
    scorer = COCOeval(truth, truth.loadRes(found), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert 0 < summary(folder)["val"]["box_map"] == pytest.approx(100 * scorer.stats[0], rel=1e-3)
    command(*keys, "nproc=2", "run_dir=two")
    assert summary("two")["steps"] == 6 and summary("two")["val"]["count"] == 4
