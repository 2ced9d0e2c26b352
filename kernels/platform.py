"""What kernel choice needs to know of a device. Plain data, so that `plan` can describe a GPU that is not here."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Platform:
    vendor: Literal["nvidia", "amd", "cpu"]
    name: str = "CPU"
    capability: int = 0  # 90 for sm_90.
    shared_memory_bytes: int = 0  # The most that one program may take.
    sms: int = 1  # Streaming multiprocessors or compute units.
    has_nvrtc: bool = True

    @property
    def has_fp8(self) -> bool:
        return self.capability in (94, 95) if self.vendor == "amd" else self.capability >= 89

    @property
    def is_hopper(self) -> bool:
        return (self.vendor, self.capability) == ("nvidia", 90)

    @property
    def runs_sm90(self) -> bool:
        """Whether our CUDA kernels can be built and run."""
        return self.is_hopper and self.has_nvrtc

    @property
    def triton_obstacle(self) -> str | None:
        """Why only the references can run here, if that is so."""
        if self.vendor == "cpu":
            return "no GPU"
        return f"sm_{self.capability} is older than sm_80" if self.vendor == "nvidia" and self.capability < 80 else None

    @property
    def max_stages(self) -> int:
        """Of a GEMM's software pipeline. At 4, Triton 3.8's ping-pong pass for AMD crashes on two dots in a loop."""
        return 3 if self.vendor == "amd" else 8

    @property
    def fp8_dtype(self) -> str:
        """The format in which FP8 weights are held. MI300's matrix cores know only fnuz."""
        return "float8_e4m3fnuz" if (self.vendor, self.capability) == ("amd", 94) else "float8_e4m3fn"
