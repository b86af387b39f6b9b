"""A cohort's state at an epoch's end, as plain arrays. Random streams restart each epoch, so none is saved."""

import io
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from poolbench.files import replacing
from poolbench.training.trial_state import TrainingState, TrialState


def save(path: Path, members: Sequence[TrialState]) -> None:
    arrays: dict[str, Any] = {}
    for number, member in enumerate(members):
        arrays[f"{number}/course/json"] = np.frombuffer(member.course.model_dump_json().encode(), np.uint8)
        for part, tensors in (("state", member.state()), ("best", member.best), ("moments", member.moments)):
            arrays |= {f"{number}/{part}/{name}": tensor.cpu().numpy() for name, tensor in tensors.items()}
    with replacing(path) as file:
        np.savez(file, **arrays)


def restore(path: Path, members: Sequence[TrialState], device: torch.device) -> None:
    """Continue from the checkpoint, if there is a whole one."""
    saved: list[dict[str, dict[str, Tensor]]] = [
        {"course": {}, "state": {}, "best": {}, "moments": {}} for _ in members
    ]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in archive:
                number, part, name = key.split("/", 2)
                saved[int(number)][part][name] = torch.from_numpy(archive[key]).to(device)
        courses = [
            TrainingState.model_validate_json(parts["course"]["json"].cpu().numpy().tobytes()) for parts in saved
        ]
    except FileNotFoundError:
        return
    except (OSError, ValueError, EOFError, LookupError, zipfile.BadZipFile):
        print(f"{path} is damaged: its trials start again", file=sys.stderr)
        return
    for member, parts, course in zip(members, saved, courses, strict=True):
        member.load(parts["state"])
        member.course, member.best, member.moments = course, parts["best"], parts["moments"]


def weights_archive(member: TrialState) -> bytes:
    """The network's `state_dict` as an .npz file."""
    arrays: dict[str, Any] = {name: tensor.contiguous().cpu().numpy() for name, tensor in member.state().items()}
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()
