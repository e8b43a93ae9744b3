"""Every shim, with the releases that need it. A shim is a function that records its changes in a `Patches`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvcompat.adapters.release import within
from kvcompat.downstream.patches import Patches
from kvcompat.downstream.shims import (
    cache_classes,
    cache_methods,
    configs,
    embeddings,
    generate,
    generation_helpers,
    hooks,
    imports,
    loading,
    masks,
    model_calls,
    model_methods,
    replaced_forwards,
    rotary,
    shipped_parts,
    tying,
)


@dataclass(frozen=True)
class Shim:
    apply: Callable[[Patches], None]
    since: str | None = None
    before: str | None = None

    @property
    def name(self) -> str:
        return self.apply.__name__


# Where two shims wrap one method, the later one runs first.
SHIMS = (
    Shim(cache_classes.subclasses, since="4.54"),
    Shim(cache_classes.bare_base, since="4.54"),
    Shim(cache_classes.static_arguments, since="4.54"),
    Shim(cache_classes.sink_cache, since="4.53"),
    Shim(cache_classes.hybrid_cache, since="4.56"),
    Shim(cache_classes.removed_classes, since="4.56"),
    Shim(cache_methods.tensor_lists, since="4.54"),
    Shim(cache_methods.lengths, since="4.49"),
    Shim(cache_methods.static_sizes, since="5.20"),
    Shim(cache_methods.batch_splits, since="4.54"),
    Shim(cache_methods.tuple_form, since="5.0"),
    Shim(cache_methods.crop_to_length, since="5.15"),
    Shim(cache_methods.pickles, since="4.54"),
    Shim(cache_classes.dropped_arguments, since="4.50"),
    Shim(imports.helpers, since="4.37"),
    Shim(imports.modules, since="4.40"),
    Shim(imports.package_probe, since="5.3"),
    Shim(imports.decorators, since="5.2"),
    Shim(imports.moe_output, since="5.8"),
    Shim(imports.default_rope, since="5.0"),
    Shim(configs.own_configs, since="5.0"),
    Shim(configs.shipped_configs, since="5.0"),
    Shim(model_methods.mask_methods, since="5.0"),
    Shim(model_methods.support_flags, since="4.54"),
    Shim(model_methods.own_resizing, since="4.46"),
    Shim(model_methods.reentrant_checkpoints, since="5.0"),
    Shim(model_methods.float32_modules, since="4.51", before="5.0"),
    Shim(masks.window_width, since="4.39"),
    Shim(masks.unmasked_padding, since="4.39"),
    Shim(masks.wide_masks, since="5.0"),
    Shim(masks.mask_builders, since="5.4"),
    Shim(loading.constructed_state, since="4.51"),
    Shim(loading.shared_parameters, since="4.51", before="5.0"),
    Shim(loading.loaded_weights, since="5.0"),
    Shim(loading.default_dtype, since="5.0"),
    Shim(loading.checkpoint_keys, since="5.0", before="5.13"),
    Shim(tying.untied_head, since="4.54"),
    Shim(tying.outer_tie_setting, since="4.49", before="5.0"),
    Shim(tying.tied_weights, since="5.0"),
    Shim(tying.post_init, since="5.0"),
    Shim(generate.generation_mixin, since="4.52"),
    Shim(generate.old_protocol, since="4.45"),
    Shim(embeddings.leading_bos, since="4.38"),
    Shim(generation_helpers.extract_past, since="4.45"),
    Shim(generation_helpers.first_positions, since="4.52"),
    Shim(generation_helpers.own_loops, since="4.45"),
    Shim(generation_helpers.logits_warpers, since="4.45"),
    Shim(generation_helpers.optional_positions, since="4.46", before="5.3"),
    Shim(generation_helpers.inherited_preparation, since="5.3"),
    Shim(rotary.old_signatures, since="4.48"),
    Shim(shipped_parts.attention_classes, since="4.48"),
    Shim(shipped_parts.flash_method, since="4.43"),
    Shim(shipped_parts.module_names, since="4.48"),
    Shim(shipped_parts.mask_method, since="4.53"),
    Shim(shipped_parts.old_callers, since="4.48"),
    Shim(replaced_forwards.replaced_forwards, since="4.48"),
    Shim(hooks.hook_keywords, since="4.56"),
    Shim(model_calls.objects_for_old_models),
    Shim(model_calls.tuples_for_new_models, since="4.48"),
    Shim(model_calls.whole_caches, since="4.56"),
    Shim(model_calls.old_keywords, since="4.45"),
)


def apply(shims: Iterable[Shim]) -> Patches:
    """Apply those of `shims` that concern the installed release: all of them or, after an error, none."""
    patches = Patches()
    try:
        for shim in shims:
            if within(shim.since, shim.before):
                shim.apply(patches)
    except BaseException:
        patches.close()
        raise
    return patches
