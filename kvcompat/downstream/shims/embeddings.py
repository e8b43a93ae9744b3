"""`generate` from embeddings alone. Up to 4.37 its output began with the BOS token, which callers cut off."""

import os
from types import FrameType
from typing import Any

import torch
from packaging.version import Version
from transformers import GenerationMixin

from kvcompat.downstream import environment_variables
from kvcompat.downstream.callers import third_party_caller
from kvcompat.downstream.functions import traits
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.releases.requirement import requirement_of

_FIRST_WITHOUT = Version("4.38.0.dev0")


def leading_bos(patches: Patches) -> None:
    """For code written before 4.38, the output of `generate(inputs_embeds=...)` begins with the BOS token."""
    patches.wrap(GenerationMixin, "generate", _generate)


def _generate(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    embeds, caller = kwargs.get("inputs_embeds"), third_party_caller()
    has_ids = any(each is not None for each in (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")))
    if embeds is None or has_ids or model.config.is_encoder_decoder or not caller or not _expects_bos(model, caller):
        return original(model, *args, **kwargs)
    settings = [
        kwargs,
        *map(vars, filter(None, (*args[1:2], kwargs.get("generation_config"), model.generation_config))),
    ]

    def setting(name: str) -> Any:
        return next((each[name] for each in settings if each.get(name) is not None), None)

    if setting("bos_token_id") is not None:
        kwargs["input_ids"] = torch.full((len(embeds), 1), setting("bos_token_id"), device=embeds.device)
        if kwargs.get("attention_mask") is None:
            kwargs["attention_mask"] = torch.ones(embeds.shape[:2], dtype=torch.long, device=embeds.device)
        if setting("max_new_tokens") is None:  # the embeddings did not count towards the length
            kwargs["max_new_tokens"] = (setting("max_length") or 20) - 1
        if setting("min_new_tokens") is None and setting("min_length"):
            kwargs["min_new_tokens"] = setting("min_length") - 1
    return original(model, *args, **kwargs)


def _expects_bos(model: Any, caller: FrameType) -> bool:
    """The call looks the same on every release, so only what surrounds it can tell."""
    required = requirement_of(caller.f_code.co_filename)
    if required is not None and (required.is_capped or Version(required.release) >= _FIRST_WITHOUT):
        return Version(required.release) < _FIRST_WITHOUT
    saved_by = getattr(model.config, "transformers_version", None)
    if saved_by and traits(model.forward).is_third_party:
        return Version(saved_by) < _FIRST_WITHOUT
    return os.environ.get(environment_variables.RELEASE) == ""  # `kvcompat run` declares the whole program old
