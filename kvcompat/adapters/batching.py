"""transformers' continuous batching, for the chat benchmark to compare with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import transformers

from kvcompat.adapters.upstream import Model
from kvcompat.errors import CacheError

IS_AVAILABLE = hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size")
"""Earlier releases configure it in other ways, and the first ones share no prefixes."""


@contextmanager
def one_at_a_time(
    model: Model, slots: int, new_tokens: int
) -> Iterator[Callable[[list[int]], tuple[list[int], float]]]:
    """The engine of `generate_batch`, kept running so that it keeps its prefixes, with room for `slots` tokens.

    Yields a function from a prompt to its greedy reply and the `perf_counter` of the reply's first token.
    """
    settings = transformers.ContinuousBatchingConfig
    batching = settings(num_blocks=slots // settings.page_size + 2, max_batch_tokens=4096, max_requests_per_batch=1)
    greedy = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager:

        def reply(prompt: list[int]) -> tuple[list[int], float]:
            manager.add_request(prompt, max_new_tokens=new_tokens, record_timestamps=True)
            while (result := manager.get_result(timeout=1)) is None and manager.is_running():
                pass
            if result is None or result.error:
                raise CacheError(f"generate_batch failed ({result and result.error}); leave it out with --only")
            return result.generated_tokens, result.timestamps[0]

        yield reply
