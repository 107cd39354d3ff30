"""One line on what to try, when a run has spent much of its time waiting for data."""

LARGE_WAIT = 0.1
FEWER_CPU_STAGES = "loader=gpu_decode, which decodes on the GPU, or loader=auto"
A_CACHE = "loader=cached, which decodes only once, or a faster disk"
A_LARGER_CACHE = "a larger loader.budget_gb, or loader.max_side (the first epoch is always slower)"
NEXT_TRY = {"gpu_decode": A_CACHE, "cached": A_LARGER_CACHE, "resident": A_LARGER_CACHE}


def advice(wait: float, loader: str, on_gpu: bool) -> str | None:
    if wait < LARGE_WAIT:
        return None
    usual = FEWER_CPU_STAGES if on_gpu else "more loader.workers, or loader=cached"
    device = "GPU" if on_gpu else "model"
    return (
        f"The {device} waited for data {wait:.0%} of the time. Try {NEXT_TRY.get(loader, usual)}."
    )
