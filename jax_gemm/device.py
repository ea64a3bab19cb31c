"""What the planner knows of the processor that it plans for."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: int = 0  # 90 for sm_90, and 0 for the CPU
    multiprocessors: int = 0
    shared_bytes: int = 0  # the most that one block can have

    @property
    def is_gpu(self) -> bool:
        return self.capability > 0

    @property
    def is_measured(self) -> bool:
        """Whether the tuning, and the rules for leaving XLA, were measured on this architecture."""
        return self.capability == 90


CPU = Device("CPU")

# A common card of each architecture, for planning without one.
TARGETS = {
    "sm_80": Device("sm_80", 80, 108, 163 * 1024),
    "sm_86": Device("sm_86", 86, 82, 99 * 1024),
    "sm_87": Device("sm_87", 87, 16, 163 * 1024),
    "sm_89": Device("sm_89", 89, 128, 99 * 1024),
    "sm_90": Device("sm_90", 90, 132, 227 * 1024),
    "sm_100": Device("sm_100", 100, 148, 227 * 1024),
    "sm_120": Device("sm_120", 120, 170, 99 * 1024),
}


def gpu_refusal(device: Device) -> str | None:
    """Why our portable kernels cannot run here, if they cannot."""
    if not device.is_gpu:
        return "it needs a CUDA GPU"
    if device.capability < 80:
        return f"it needs sm_80 or newer, and this GPU is sm_{device.capability}"
    return None
