"""Choosing devices, and setting one up so that results repeat."""

import os
import platform
import re
from pathlib import Path

import torch
from joblib import cpu_count

from poolbench.errors import InputError


def choose(wanted: str) -> list[str]:
    """A device for each worker that the machine can keep busy: every GPU, or every core that we may use."""
    wanted = wanted.strip().lower()
    gpus = [f"cuda:{index}" for index in range(0 if wanted == "cpu" else torch.cuda.device_count())]
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return ["cpu"] * cpu_count(only_physical_cores=True)
    if not re.fullmatch(r"auto|cuda|cuda:\d+(,cuda:\d+)*", wanted):
        raise InputError(f"--device {wanted}: use auto, cpu, cuda, or GPUs such as cuda:0,cuda:1")
    chosen = gpus if wanted in ("auto", "cuda") else wanted.split(",")
    if not chosen or not set(chosen) <= set(gpus):
        raise InputError(f"--device {wanted}: torch sees {len(gpus)} CUDA devices here; use --device auto")
    return chosen


def set_up(name: str) -> torch.device:
    device = torch.device(name)
    torch.set_flush_denormal(True)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return device


def hardware(name: str) -> str:
    if name.startswith("cuda"):
        return torch.cuda.get_device_name(name)
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
