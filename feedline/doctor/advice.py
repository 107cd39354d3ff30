"""From one rank's measurements to what to change, the largest gain first."""

from dataclasses import dataclass
from typing import Any

# The stages of loading a sample, as stages.py names them.
WAITING, DECODING, MODEL, REST = "reading (waiting for storage)", "decoding", "a model", "the rest"
WORTH_IT, LARGE_PHOTO = 1.05, 1.5  # a gain; and megapixels
LESSONS = {
    "ladder": "00_ladder.md",
    "cuda": "01_cuda_in_collate.md",
    "files": "02_pt_files.md",
    "model": "03_model_in_workers.md",
    "transform": "04_per_sample.md",
    "copies": "05_ddp_copies.md",
    "workers": "06_cheap_samples.md",
}


@dataclass
class Change:
    cause: str
    words: str
    lesson: str
    gain: float | None  # as a multiple of today's speed
    measured: bool = False


def changes(
    notes: dict[str, Any], actual: float, ceiling: float, restart: float, trial: float | None
) -> list[Change]:
    """The arguments are seconds for each step."""
    spent, workers, found = notes.get("stages", {}).get("seconds", {}), notes["workers"], []
    total = sum(spent.values()) or 1

    def without(seconds: float) -> float:
        """The gain if a sample took so much less."""
        left, steady = 1 - seconds / total, actual - restart
        step = max(ceiling, steady * left) if workers else ceiling + (steady - ceiling) * left
        return actual / (step + restart)

    def blame(cause: str, stage: str, words: str, lesson: str) -> None:
        if (share := spent.get(stage, 0) / total) > 0.4:
            found.append(
                Change(
                    cause, f"{share:.0%} of a sample's time {words}", lesson, without(spent[stage])
                )
            )

    blame(
        "slow_storage",
        WAITING,
        "is spent waiting. Copy the data to a local disk, or pack it into shards.",
        "files",
    )
    blame(
        "model_in_workers",
        MODEL,
        "goes to a model. Run it in the training loop, on the whole batch.",
        "model",
    )
    if (megapixels := notes.get("stages", {}).get("megapixels", 0)) > LARGE_PHOTO:
        words = f"The photos have {megapixels:.1f} megapixels. Shrink them once, beforehand."
        found.append(
            Change("large_photos", words, "ladder", without(total * (1 - 0.3 / megapixels)))
        )
    else:
        for stage in spent:
            if stage.startswith("transform "):
                blame(
                    "slow_transform",
                    stage,
                    f"goes to the {stage}. Apply it to the batch, on the device.",
                    "transform",
                )
    if workers and not notes["persistent"]:
        words = "The workers start again in every epoch. Pass persistent_workers=True."
        found.append(Change("restarting_workers", words, "workers", actual / (actual - restart)))
    if trial:
        cause = "too_few_workers" if notes["trial_workers"] > workers else "too_many_workers"
        words = f"Pass num_workers={notes['trial_workers']}, in place of {workers}."
        found.append(
            Change(cause, words, "workers", (actual - restart) / max(trial, ceiling), True)
        )
    elif "trial_workers" not in notes and workers < notes["cores"] and not notes["cuda_batches"]:
        words = f"Pass num_workers={notes['cores']}, in place of {workers}."
        found.append(
            Change(
                "too_few_workers",
                words,
                "workers",
                without(total * (1 - max(workers, 0.9) / notes["cores"])),
            )
        )
    if notes["cuda_batches"]:
        words = "The loader makes CUDA tensors. Have workers make CPU ones, and copy each batch."
        found.append(Change("cuda_in_loader", words, "cuda", actual / ceiling))
    found = found if ceiling < 0.9 * actual else []

    for each in notes.get("transfers", {}).values():
        if each["kind"] == "copy" and (each["blocking"] or not each["pinned"]):
            cause = "blocking_copy" if each["pinned"] else "pageable_memory"
            words = (
                f"Copy with non_blocking=True at {each['place']}"
                + ", and pass pin_memory=True" * (not each["pinned"])
            )
            seconds = min(each["seconds"] / max(len(notes["times"]["transfers"]), 1), ceiling / 2)
            found.append(Change(cause, f"{words}.", "copies", ceiling / (ceiling - 0.8 * seconds)))

    # A cause comes before the extra workers that only hide it.
    found = [change for change in found if (change.gain or 0) >= WORTH_IT]
    found.sort(
        key=lambda change: -(change.gain or 0) / (1.15 if change.cause == "too_few_workers" else 1)
    )
    if notes["image_folder"] and ceiling < 0.9 * actual:
        words = (
            "Replace the data set, its transforms, any sampler and the DataLoader:\n"
            "       import feedline\n"
            f"       loader = feedline.Loader({notes['image_folder']!r}, {notes['batch_size']})"
        )
        found.append(Change("feedline_loader", words, "ladder", None))
    return found
