"""Each pretraining method's declaration: the models that it reads and the files that it writes.

Other modules query these declarations instead of comparing method names. They import no torch.
"""

from dataclasses import dataclass

from warplab.core.config.schema import Config

PU_WEIGHTS, PU_EXAMPLES = "pu_weights.npy", "ambiguity.npz"


@dataclass(frozen=True)
class MethodSpec:
    """A method's inputs and artifacts. With any method, `pretrain.init` sets the initial model."""

    # Whether the default initial weights are those of `pretrain.foundation`, or else random.
    starts_from_foundation: bool = False
    is_frozen: bool = False  # whether the encoder keeps its initial weights
    # Whether it reads the model `methods.NAME.teacher`, which defaults to `pretrain.foundation`.
    has_teacher: bool = False
    # The files that `Method.save_artifacts` may write. The method's settings can disable them.
    artifacts: tuple[str, ...] = ()

    @property
    def uses_foundation(self) -> bool:
        """Whether the method reads the foundation model unless a setting names another model."""
        return self.starts_from_foundation or self.has_teacher


METHOD_SPECS = {
    "regression": MethodSpec(),
    "rotnet": MethodSpec(artifacts=(PU_WEIGHTS, PU_EXAMPLES)),
    "decoupling": MethodSpec(artifacts=(PU_WEIGHTS, PU_EXAMPLES)),
    "simclr": MethodSpec(),
    "warp": MethodSpec(),
    "frozen": MethodSpec(starts_from_foundation=True, is_frozen=True),
    "adapt": MethodSpec(starts_from_foundation=True),
    "distil": MethodSpec(has_teacher=True),
}
METHOD_ARTIFACTS = tuple(
    dict.fromkeys(name for spec in METHOD_SPECS.values() for name in spec.artifacts)
)
TEACHER_SETTINGS = {  # method name -> config key
    name: f"methods.{name}.teacher" for name, spec in METHOD_SPECS.items() if spec.has_teacher
}


def get_method_spec(config: Config) -> MethodSpec:
    """Return the declaration of `config.pretrain.method`."""
    return METHOD_SPECS[config.pretrain.method]


def get_initial_model_key(config: Config) -> str | None:
    """Return the key under `pretrain` that names the initial model, or None for random weights."""
    if config.pretrain.init:
        return "init"
    return "foundation" if get_method_spec(config).starts_from_foundation else None


def get_teacher_reference(config: Config) -> str | None:
    """Return the teacher's model reference, or None if the method has no teacher or none is set."""
    if not get_method_spec(config).has_teacher:
        return None
    return _get_explicit_teacher(config) or config.pretrain.foundation


def reads_only_foundation(config: Config) -> bool:
    """Return whether pretraining with `config` reads the foundation model and no other model."""
    has_other_model = config.pretrain.init or _get_explicit_teacher(config)
    return get_method_spec(config).uses_foundation and not has_other_model


def _get_explicit_teacher(config: Config) -> str | None:
    if not get_method_spec(config).has_teacher:
        return None
    teacher: str | None = getattr(config.methods, config.pretrain.method).teacher
    return teacher
