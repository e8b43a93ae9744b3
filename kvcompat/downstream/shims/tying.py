"""Tied weights in old models, which tie by running code. Since 5.0 a model declares pairs of names instead."""

from contextlib import closing
from typing import Any

from transformers import PreTrainedModel

from kvcompat.downstream import eras
from kvcompat.downstream.functions import defined_by_third_party, is_third_party_class, traits
from kvcompat.downstream.old_layers import no_init_weights
from kvcompat.downstream.patches import Patches


def untied_head(patches: Patches) -> None:
    """An `lm_head` is not tied to the embeddings of a model that never asked for it."""

    def head(original: Any, model: Any) -> Any:
        asked = model._tied_weights_keys or not eras.is_old_model(type(model))
        return original(model) if asked else None

    patches.wrap(PreTrainedModel, "get_output_embeddings", head)


def outer_tie_setting(patches: Patches) -> None:
    """`tie_word_embeddings` is read from an old model's own config, and not from a `decoder` config inside it."""

    def tie(original: Any, model: Any) -> Any:
        with closing(Patches()) as scope:
            if hasattr(model.config, "decoder") and eras.is_old_model(type(model)):
                scope.set(model.config, "get_text_config", lambda **_: model.config)
            return original(model)

    names = ("tie_embeddings_and_encoder_decoder", "tie_weights")
    patches.wrap(PreTrainedModel, next(name for name in names if hasattr(PreTrainedModel, name)), tie)


def tied_weights(patches: Patches) -> None:
    """`get_output_embeddings`, `_tie_weights` and a model's own `tie_weights` decide what is tied."""
    patches.set(PreTrainedModel, "_tie_or_clone_weights", _share)
    patches.wrap(PreTrainedModel, "get_expanded_tied_weights_keys", _pairs)
    patches.wrap(PreTrainedModel, "mark_tied_weights_as_initialized", _keep_missing)

    def visit(cls: Any) -> None:
        own = traits(vars(cls).get("tie_weights"))
        if own.is_third_party and not own.takes("missing_keys"):
            patches.wrap(cls, "tie_weights", _tie_both_ways)

    patches.each_subclass(PreTrainedModel, visit)


def _share(model: Any, output_embeddings: Any, input_embeddings: Any) -> None:
    output_embeddings.weight = input_embeddings.weight
    model._adjust_bias(output_embeddings, input_embeddings)


def _keep_missing(original: Any, model: Any, *reports: Any) -> None:
    """5.3 takes the tied weights of remote code off the list of missing ones, and then does not tie them."""
    missing = [set(report.missing_keys) & model.all_tied_weights_keys.keys() for report in reports]
    original(model, *reports)
    for report, keys in zip(reports, missing, strict=True):
        report.missing_keys |= keys


def _tie_both_ways(own: Any, model: Any, **options: Any) -> Any:
    if options:  # only this tells the loader that a tied weight is not a missing one
        PreTrainedModel.tie_weights(model, **options)
    return own(model)


def _pairs(original: Any, model: Any, all_submodels: bool = False) -> Any:
    """Tie as old releases did, and report what is shared as a result."""
    if all_submodels or not (eras.is_old_model(type(model)) or isinstance(model._tied_weights_keys, list)):
        return original(model, all_submodels)
    if defined_by_third_party(type(model), "tie_weights") and "_tying" not in vars(model):
        model._tying = True  # it may come back here through `super().tie_weights()`
        try:
            model.tie_weights()
        finally:
            del model._tying
    else:
        head = model.get_output_embeddings() if getattr(model.config, "tie_word_embeddings", True) else None
        if head is not None:
            model._tie_or_clone_weights(head, model.get_input_embeddings())
        for module in model.modules():
            if hasattr(module, "_tie_weights"):
                module._tie_weights()
    first: dict[int, str] = {}
    sources = {name: first.setdefault(id(p), name) for name, p in model.named_parameters(remove_duplicate=False)}
    pairs = {name: source for name, source in sources.items() if name != source}
    if pairs or model._tied_weights_keys:  # `save_pretrained` reads this
        model._tied_weights_keys = dict(pairs)
    return pairs


def post_init(patches: Patches) -> None:
    """A model whose `__init__` ends with `init_weights()`, or with nothing, gets what `post_init()` sets up."""

    def catch_up(model: Any) -> None:
        if "all_tied_weights_keys" not in vars(model) and "config" in vars(model):
            with no_init_weights():
                PreTrainedModel.post_init(model)

    def init_weights(original: Any, model: Any) -> None:
        catch_up(model)
        original(model)

    def visit(cls: Any) -> None:
        def init(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
            original(model, *args, **kwargs)
            if next(base for base in type(model).__mro__ if "__init__" in vars(base)) is cls:
                catch_up(model)

        if is_third_party_class(cls) and "__init__" in vars(cls) and "post_init" not in traits(cls.__init__).names:
            patches.wrap(cls, "__init__", init)

    patches.wrap(PreTrainedModel, "init_weights", init_weights)
    patches.each_subclass(PreTrainedModel, visit)
