"""Configs as they were before 5.0."""

from typing import Any

from transformers import GenerationConfig, PretrainedConfig

from kvcompat.downstream import eras
from kvcompat.downstream.callers import third_party_caller
from kvcompat.downstream.patches import Patches

_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("add_cross_attention", "is_decoder", "tie_encoder_decoder", "torchscript", "use_bfloat16"), False),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("cross_attention_hidden_size", "finetuning_task", "prefix", "task_specific_params")),
    "tokenizer_class": None,
    "pruned_heads": {},
}


def own_configs(patches: Patches) -> None:
    """A config class of old code has its old default fields, generation settings and `rope_scaling` as given."""
    settings = GenerationConfig._get_default_generation_params()

    class OldConfig(PretrainedConfig):  # type: ignore[misc]
        _generation_defaults = settings
        rope_scaling: Any = None
        tie_word_embeddings = True

        def __init__(self, **kwargs: Any) -> None:
            # The base class rewrites and validates `rope_parameters` if it finds any.
            self._initialising = True
            kept = {name: kwargs.pop(name) for name in (*settings, "rope_scaling") if name in kwargs}
            rope = kwargs.pop("rope_parameters", None)
            super().__init__(**kwargs)
            del self._initialising
            for name, value in kept.items():
                setattr(self, name, value)
            if rope is not None:
                self._set_rope(rope)

        @property
        def rope_parameters(self) -> dict[str, Any]:
            """For the rotary code of transformers, which old models call."""
            if "_initialising" in vars(self) or not hasattr(self, "rope_theta"):
                raise AttributeError("rope_parameters")
            scaling = self.rope_scaling or {}
            rope = {"rope_type": scaling.get("type", "default"), "rope_theta": self.rope_theta}
            rope["original_max_position_embeddings"] = getattr(self, "max_position_embeddings", None)
            own = ("original_max_position_embeddings", "partial_rotary_factor")
            return rope | scaling | {name: getattr(self, name) for name in own if hasattr(self, name)}

        @rope_parameters.setter
        def rope_parameters(self, rope: dict[str, Any]) -> None:
            self._set_rope(rope)

        def _set_rope(self, rope: dict[str, Any]) -> None:
            """A config that was saved by 5.0 or later."""
            self.rope_theta = rope.get("rope_theta", getattr(self, "rope_theta", None))
            self.rope_scaling = _old_scaling(rope)

        def _checked_by_the_subclass(self, *args: Any, **kwargs: Any) -> None:
            """Old configs validate themselves, by rules of their own."""

        standardize_rope_params = validate_rope = validate = _checked_by_the_subclass

        def _get_generation_parameters(self) -> dict[str, Any]:
            """Any that this lists make `generate` and `save_pretrained` raise."""
            return {}

    for name, value in {**_FIELDS, **settings}.items():
        if name != "use_cache":
            setattr(OldConfig, name, value)

    def visit(cls: type) -> None:
        if eras.is_old_config(cls):
            patches.rebase(cls, *(OldConfig if base is PretrainedConfig else base for base in cls.__bases__))

    patches.each_subclass(PretrainedConfig, visit)


def _old_scaling(rope: dict[str, Any] | None) -> dict[str, Any] | None:
    if not rope or "rope_type" not in rope:  # no rotary embedding, or one per layer type
        return rope
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    if rope["rope_type"] == "default" and not scaling.keys() - {"rope_type", "type"}:
        return None
    return {"type": rope["rope_type"], **scaling}


def shipped_configs(patches: Patches) -> None:
    """Old code reads `rope_theta`, `rope_scaling` and the dropped default fields from any config."""
    native = vars(PretrainedConfig)["rope_scaling"]
    rotary = {"rope_theta": "rope_theta", "rotary_emb_base": "rope_theta"}
    rotary |= {"partial_rotary_factor": "partial_rotary_factor", "rotary_pct": "partial_rotary_factor"}

    def missing(config: Any, name: str) -> Any:
        if (name in _FIELDS or name in rotary) and third_party_caller() is not None:
            if name in _FIELDS:
                return _FIELDS[name]
            if rotary[name] in (vars(config).get("rope_parameters") or {}):
                return config.rope_parameters[rotary[name]]
        raise AttributeError(f"'{type(config).__name__}' object has no attribute '{name}'")

    def scaling(config: Any) -> Any:
        rope = native.fget(config)
        return rope if third_party_caller() is None else _old_scaling(rope)

    patches.set(PretrainedConfig, "__getattr__", missing)
    patches.set(PretrainedConfig, "rope_scaling", property(scaling, native.fset))
