"""feedline.Checkpoints: saves a dict of state to last.pt and best.pt, and restores it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from feedline import world
from feedline.checkpoints import storage
from feedline.checkpoints.state import Entry, differences_by_rank, is_plain, saved_entry, to_cpu
from feedline.checkpoints.storage import Checkpoint
from feedline.errors import UserError
from feedline.logs import log


class Checkpoints:
    """Saves and restores the entries of `state`, under any names. See docs/api.md.

    Every rank calls each method at the same step, and only rank 0 touches the folder. `about`
    holds plain values that are saved beside the state, and never restored.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: dict[str, Any],
        device: torch.device,
        about: dict[str, Any] | None = None,
    ) -> None:
        self.folder, self.state, self.device, self.about = Path(folder), state, device, about or {}
        self.known: dict[str, Entry] = {}
        if self.about.keys() & storage.RESERVED or not is_plain(self.about):
            raise UserError(
                f"`about` takes plain values, under other names than {storage.RESERVED}."
            )
        for entry in self.entries():  # one that cannot be saved is refused now, not after an epoch
            entry.state_dict()

    def restore(self) -> int:
        """Put back the state from last.pt, and return its step, or 0 if there is no such file.

        Entries are changed in place. Numbers and strings are replaced in the dict.
        """
        if not world.from_rank_zero((self.folder / "last.pt").exists):
            return 0
        saved = self.read("last.pt")
        if lost := [name for name in saved["on_gpu"] if name not in self.state]:  # it lists all
            raise UserError(
                f'{self.folder / "last.pt"} has the entry "{lost[0]}", which the state lacks. '
                "Put it in the state before the run is restored, or choose another run_dir."
            )
        self.put_back(saved)
        return saved["step"]

    def save(self, step: int, best: bool = False) -> None:
        """Write the state to last.pt and, if `best`, to best.pt too."""
        copies = {e.name: e.copy() for e in self.entries() if world.rank() == 0 or not e.is_shared}
        own = {e.name: copies[e.name] for e in self.entries() if not e.is_shared}
        content = {
            **to_cpu(self.about),
            **{name: state for name, (state, _) in copies.items()},
            "step": int(step),
            "on_gpu": {name: flags for name, (_, flags) in copies.items()},
            "ranks": differences_by_rank(own),
            "kinds": {
                name: type(value).__name__
                for name, value in self.state.items()
                if isinstance(value, Optimizer | LRScheduler)
            },
        }
        names = ["best.pt", "last.pt"] if best else ["last.pt"]
        world.from_rank_zero(lambda: storage.save(content, self.folder, names))

    @contextmanager
    def best(self) -> Iterator[int]:
        """Give the state best.pt's values while the block runs, and yield that file's step."""
        saved = self.read("best.pt")
        copies = {entry.name: entry.copy() for entry in self.entries()}
        present = {name: state for name, (state, _) in copies.items()}
        on_gpu = {name: flags for name, (_, flags) in copies.items()}
        try:
            self.put_back(saved)
            yield saved["step"]
        finally:
            self.put_back(present | {"on_gpu": on_gpu, "ranks": [], "kinds": {}})

    def entries(self) -> list[Entry]:
        """Return an `Entry` for each value that is in the state now."""
        for name, value in self.state.items():
            if name in storage.RESERVED or name in self.about:
                raise UserError(f'A checkpoint has its own "{name}". Rename that entry of state.')
            if name not in self.known or self.known[name].value is not value:
                self.known[name] = Entry(name, value)
        return [self.known[name] for name in self.state]

    def read(self, name: str) -> Checkpoint:
        """Load a file on rank 0, and give it, or the reason that it cannot be read, to all."""

        def attempt() -> Checkpoint | UserError:
            try:
                return storage.load(self.folder / name)
            except UserError as error:
                return error

        if isinstance(found := world.from_rank_zero(attempt), UserError):
            raise found
        return found

    def put_back(self, saved: Checkpoint) -> None:
        for name, before in saved["kinds"].items():
            # PyTorch's optimisers, and its schedulers, take each other's state without a word.
            if name in self.state and before != (now := type(self.state[name]).__name__):
                raise UserError(
                    f"The run's {name} was {before}, and is now {now}. Choose another run_dir."
                )
        for entry in self.entries():
            if entry.name in saved:
                self.state[entry.name] = entry.restore(saved_entry(saved, entry.name, self.device))
            else:
                log.info(f'Note: the checkpoint has no state["{entry.name}"], so it starts afresh.')
