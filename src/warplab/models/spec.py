"""The specification needed to rebuild an encoder from its weights."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from warplab.core.atomic_io import FORMAT_VERSION
from warplab.core.migrations import migrate_encoder_spec
from warplab.data.decode.types import Preprocessing
from warplab.models.backbones.multispectral import count_band_triples

ENSEMBLE = "ensemble"  # the backbone name of an encoder with `members`
OPTIONAL_FIELDS = ("timm_config", "patch_block", "members")  # not stored if None


@dataclass(frozen=True)
class EncoderSpec:
    backbone: str
    preprocessing: Preprocessing  # from a file to the uint8 input
    size: int  # the backbone's input size in pixels; inputs of another size are resized
    mean: list[float]  # for each of the backbone's input channels, in 0–255
    std: list[float]
    small_stem: bool = True
    layer: str = "embedding"  # the output layer
    classes: list[str] | None = None  # set for a classifier
    pretrained: dict[str, str] | None = None  # name, hash and license of the third-party weights
    unfitted: bool = False  # third-party weights with their own preprocessing, not a dataset's
    # A Hub config.json's "pretrained_cfg" and "model_args", if they differ from timm's registry.
    timm_config: dict[str, Any] | None = None
    patch_block: str | None = None  # the block whose patches are pooled, in an ensemble's member
    members: list["EncoderSpec"] | None = None  # the encoders of an ensemble

    @property
    def pass_count(self) -> int:
        """The number of backbone passes per image. A timm backbone takes three bands per pass."""
        return count_band_triples(len(self.mean)) if "/" in self.backbone else 1

    @property
    def pixel_count(self) -> int:
        """The number of pixels that the backbone processes per image, over all passes.

        For an ensemble, it is that of the largest member.
        """
        if self.members:
            return max(member.pixel_count for member in self.members)
        return self.pass_count * self.size**2

    @property
    def upscaling_mode(self) -> str:
        """The upscaling mode. Pretrained timm weights lose accuracy on blurry bilinear input."""
        return "bicubic" if self.pretrained and "/" in self.backbone else "bilinear"

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that a model file stores in its metadata."""
        fields = asdict(self) | {"preprocessing": self.preprocessing.to_dict()}
        fields["members"] = self.members and [member.to_dict() for member in self.members]
        for name in OPTIONAL_FIELDS:
            if fields[name] is None:
                del fields[name]
        return {"format_version": FORMAT_VERSION} | fields

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        fields = migrate_encoder_spec(stored)
        fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
        if "members" in fields:
            fields["members"] = [cls.from_stored(member) for member in fields["members"]]
        return cls(**fields)
