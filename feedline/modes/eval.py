"""mode=eval: mode=predict on the validation set, whose targets it also scores against."""

from feedline.modes.predict import run as run
