"""Mixed precision: autocast, and the gradient scaler that fp16 needs."""

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class MixedPrecision:
    def __init__(self, precision: str, device: torch.device) -> None:
        self.name = default_precision(device) if precision == "auto" else precision
        self.device = device
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.name == "fp16")

    def autocast(self) -> torch.autocast:
        # No cache of cast weights, since a CUDA graph would go on reading the first step's.
        enabled = self.name != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.name], enabled, cache_enabled=False)


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
