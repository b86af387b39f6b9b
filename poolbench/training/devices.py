"""Choosing devices, and setting one up so that results repeat."""

import os
import platform
import re
import warnings
from pathlib import Path

import torch
from joblib import cpu_count

from poolbench.errors import InputError


def choose(wanted: str) -> list[str]:
    """A device for each worker that the machine can keep busy: every usable GPU, or every core that we may use."""
    wanted = wanted.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda|cuda:\d+(,cuda:\d+)*", wanted):
        raise InputError(f"--device {wanted}: use auto, cpu, cuda, or GPUs such as cuda:0,cuda:1")
    gpus = {} if wanted == "cpu" else _gpus()
    usable = [name for name, obstacle in gpus.items() if not obstacle]
    if wanted == "cpu" or (wanted == "auto" and not usable):
        return ["cpu"] * cpu_count(only_physical_cores=True)
    chosen = (usable or list(gpus)) if wanted in ("auto", "cuda") else wanted.split(",")
    if not chosen or not set(chosen) <= set(gpus):
        raise InputError(f"--device {wanted}: torch sees {len(gpus)} CUDA devices here; use --device auto")
    if obstacles := dict.fromkeys(gpus[name] for name in chosen if gpus[name]):
        raise InputError(*(f"--device {wanted}: {obstacle}" for obstacle in obstacles))
    return chosen


def unusable_gpus() -> list[str]:
    """Why the GPUs that torch counts but cannot train on are so, with what to do about it."""
    return list(dict.fromkeys(obstacle for obstacle in _gpus().values() if obstacle))


def _gpus() -> dict[str, str | None]:
    """Each GPU that torch counts, with what keeps it from training. No CUDA context is made, as each costs memory."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns at length of what we say in one line
        # The count comes from NVML, which also answers where CUDA itself cannot start.
        return {f"cuda:{index}": _obstacle(index) for index in range(torch.cuda.device_count())}


def _obstacle(index: int) -> str | None:
    try:
        name, (major, minor) = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"CUDA cannot start ({cause}): update the driver, or install a build of torch that suits it"
    if torch.version.hip or _has_code_for(major, minor):
        return None
    return (
        f"torch {torch.__version__} has no code for cuda:{index} ({name}, sm_{major}{minor}):"
        " install a build of torch that has"
    )


def _has_code_for(major: int, minor: int) -> bool:
    """Machine code (`sm_`) runs on later GPUs of its own major version, and PTX (`compute_`) on all later ones."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not builds or any(
        (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major)
        for kind, built_major, built_minor in builds
    )


def emulates_bfloat16(name: str) -> bool:
    """NVIDIA GPUs before Ampere (sm_80) have no bfloat16 arithmetic. Results are right there, but slow."""
    return name.startswith("cuda") and not torch.version.hip and torch.cuda.get_device_capability(name)[0] < 8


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
    """The device's model, for the report."""
    if name.startswith("cuda"):
        return torch.cuda.get_device_name(name)
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text(encoding="utf-8")) if details.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
