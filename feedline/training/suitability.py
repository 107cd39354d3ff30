"""Explains a failure of the rehearsal: the steps that are tried before any real work.

A model that does not suit its input or its task then gives a message that names the keys. A bug in
the user's own code keeps its traceback.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import numpy as np
import torch

from feedline.data.batch import Batch
from feedline.data.plan import Job
from feedline.errors import UserError, message_of
from feedline.training.learner import Learner
from feedline.training.scores import Scores, merit_of
from feedline.training.tasks import BUILT_IN

LIBRARIES = {"torch", "timm", "torchvision"}


def try_validation(learner: Learner, shape: tuple[int, ...]) -> None:
    with explaining(learner, f"validate on images of {list(shape)}"), learner.evaluating():
        task, device = learner.task, learner.device
        batch = Batch(torch.zeros(2, *shape, device=device), task.random_targets(2).to(device), {})
        images, targets, _ = learner.augment(batch, Job("val", 0, np.arange(2)))
        outputs = learner.predict(images)
        if isinstance(task, BUILT_IN) and outputs.shape != (2, task.outputs):
            raise UserError(
                f"For two images, the model gives {list(outputs.shape)}, and the task needs "
                f"{[2, task.outputs]}. Check the keys of model: it must use `outputs`."
            )
        if "loss" not in (each := task.scores(outputs, targets)):
            raise UserError(f'The scores of {learner.cfg.task._target_} must include "loss".')
        if learner.cfg.monitor and learner.cfg.mode == "train":  # a mistake would show an epoch on
            (scores := Scores()).add(each, batch)
            names = scores.means(task=task) | ({"auroc": 0} if task.outputs == 2 else {})
            merit_of(names, learner.cfg.monitor, task)


@contextmanager
def explaining(learner: Learner, attempt: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError, IndexError, TypeError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        advice = f"The model cannot {attempt}. {keys_to_check(learner)}"
        if package_of(frames[-1]) not in LIBRARIES and not is_the_learner(frames[-1]):
            error.add_note(advice)
            raise
        own = [f for f in frames if package_of(f) not in {*LIBRARIES, "feedline", "contextlib"}]
        where = f" ({own[-1].f_code.co_filename}:{own[-1].f_lineno})" if own else ""
        raise UserError(f"{advice}\n{message_of(error).splitlines()[0]}{where}") from error


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").split(".")[0]


def is_the_learner(frame: FrameType) -> bool:
    return Path(frame.f_code.co_filename).name in ("learner.py", "tasks.py")


def keys_to_check(learner: Learner) -> str:
    cfg = learner.cfg
    if getattr(learner.module, "pretrained_cfg", {}).get("fixed_input_size"):
        size = learner.shape[1] if learner.shape[1] == learner.shape[2] else list(learner.shape[1:])
        return f"It takes one size only: leave val_image_size out, and add +model.img_size={size}."
    keys = "image_size", "val_image_size", "batch_size", "accumulate", "precision", "compile"
    return f"Check model and task against {', '.join(f'{key}={cfg[key]}' for key in keys)}."
