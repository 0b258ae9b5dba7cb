"""Settings of the pretext tasks."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from warplab.core.config.base import Auto, Count, NonNegative, Positive, Proportion, Section
from warplab.core.config.data import Size

MethodName = Literal[
    "regression", "rotnet", "decoupling", "simclr", "warp", "frozen", "adapt", "distil"
]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1, strict=True)]
Area = Annotated[float, Field(gt=0, le=1, strict=True)]
ColorStrength = Annotated[float, Field(ge=0, le=1.2, strict=True)]


class TargetWeights(Section):
    """The loss weight λ of each regression target."""

    rotation: NonNegative = 1.0
    translation: NonNegative = 1.0
    scale: NonNegative = 1.0
    flip: NonNegative = 1.0
    aspect: NonNegative = 1.0
    shear: NonNegative = 1.0
    brightness: NonNegative = 1.0
    contrast: NonNegative = 1.0
    saturation: NonNegative = 1.0
    hue: NonNegative = 1.0


class RegressionConfig(Section):
    """Each range is a half-width around the identity transform; 0 disables the transform."""

    rotation: Annotated[float, Field(ge=0, le=180, strict=True)] = 180.0  # degrees
    translation: Annotated[float, Field(ge=0, le=32, strict=True)] = 10.0  # pixels at 32 px
    scale: FractionBelowOne = 0.5
    flip: bool = False
    aspect: Proportion = 0.0  # log of width over height
    shear: Annotated[float, Field(ge=0, le=60, strict=True)] = 0.0  # degrees
    brightness: FractionBelowOne = 0.0
    contrast: FractionBelowOne = 0.0
    saturation: Proportion = 0.0
    hue: Annotated[float, Field(ge=0, le=0.5, strict=True)] = 0.0  # turns
    weights: TargetWeights = Field(default_factory=TargetWeights)
    edges: Literal["black", "free"] = "black"
    angle: Literal["linear", "circular"] = "linear"
    units: Literal["scaled", "raw"] = "scaled"

    @model_validator(mode="after")
    def _validate_target_weights(self) -> Self:
        if not any(getattr(self, name) and weight for name, weight in self.weights):
            raise ValueError("needs one transform whose range and weight are above 0")
        return self


class RotNetConfig(Section):
    pu: bool = False
    gamma: Positive = 2.0
    pu_start: Proportion = round(210 / 245, 3)  # fraction of training before weighting starts
    pu_effort: Positive = 0.5  # the estimator's training length, relative to the run's


class ViewsConfig(Section):
    min_area: Area = 0.3
    colour: ColorStrength = 0.5
    grey: Proportion = 0.2


class DecouplingConfig(ViewsConfig, RotNetConfig):
    pu: bool = True
    hidden: Annotated[int, Field(ge=0, le=8192, multiple_of=2, strict=True)] = 0
    split: bool = True  # if False, each loss uses the whole feature vector
    # With any of these three enabled, each rotated copy is augmented independently. Otherwise
    # all four copies share one random shift.
    min_area: Area = 1.0
    colour: ColorStrength = 0.0
    grey: Proportion = 0.0
    lambda_c: NonNegative = 1.0
    lambda_r: NonNegative = 1.0
    lambda_n: NonNegative = 1.0
    tau: Positive = 0.07
    distance: Literal["mse", "euclidean"] = "mse"
    bank_momentum: FractionBelowOne = 0.5
    bank_warmup: NonNegative = 4.0  # epochs over which the weight of Ln ramps up
    negatives: Count = 4096
    exact_up_to: Count = 65_536  # image count above which negatives are sampled

    @model_validator(mode="after")
    def _validate_loss_weights(self) -> Self:
        if not (self.lambda_c or self.lambda_r or self.lambda_n):
            raise ValueError("needs one λ above 0")
        return self


class SimCLRConfig(ViewsConfig):
    tau: Positive = 0.2


class CropsConfig(ViewsConfig):
    """Crop settings shared by `warp`, `adapt` and `distil`."""

    resolution: Area = 0.5  # a crop's side length in pixels, relative to the image's
    min_area: Area = 0.2
    max_area: Area = 0.7

    @model_validator(mode="after")
    def _validate_area_range(self) -> Self:
        if self.min_area > self.max_area:
            raise ValueError("needs a min_area that is at most its max_area")
        return self


class WarpConfig(CropsConfig):
    tau: Positive = 0.2
    crops: Annotated[int, Field(ge=2, le=16)] = 4
    lambda_t: NonNegative = 3.0


class FrozenConfig(Section):
    pass


class AdaptConfig(CropsConfig):
    tau: Positive = 0.3
    colour: ColorStrength = 0.3
    grey: Proportion = 0.0
    # Fraction of the positive pairs that are two crops of one image. The rest pair neighbors.
    lambda_crops: Proportion = 0.5
    large_area: Area = 0.5  # minimum area of a crop that is paired with a neighbor's
    neighbours: Count = 5
    blocks: Count = 4  # number of final blocks that are trained
    patches: Area = 1.0  # fraction of a view's patches that a Vision Transformer receives
    images: Annotated[int, Field(ge=2, strict=True)] | Auto = "auto"  # maximum image count
    size: Size | Auto = "auto"  # the input size in pixels, unless pretrain.size is set


class DistilConfig(CropsConfig):
    teacher: str | None = None  # a model reference; None means pretrain.foundation
    size: Size | Auto = "auto"  # the teacher's input size in pixels
    crops: Annotated[int, Field(ge=1, le=16)] = 1
    resolution: Area = 0.75
    min_area: Area = 0.5
    max_area: Area = 1.0
    colour: ColorStrength = 0.15
    grey: Proportion = 0.0


class MethodsConfig(Section):
    regression: RegressionConfig = Field(default_factory=RegressionConfig)
    rotnet: RotNetConfig = Field(default_factory=RotNetConfig)
    decoupling: DecouplingConfig = Field(default_factory=DecouplingConfig)
    simclr: SimCLRConfig = Field(default_factory=SimCLRConfig)
    warp: WarpConfig = Field(default_factory=WarpConfig)
    frozen: FrozenConfig = Field(default_factory=FrozenConfig)
    adapt: AdaptConfig = Field(default_factory=AdaptConfig)
    distil: DistilConfig = Field(default_factory=DistilConfig)
