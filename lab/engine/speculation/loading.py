"""Checks a draft model against the real one, and makes the speculator that the options ask for."""

from dataclasses import replace

from lab.cpu.resources import Threads
from lab.engine.config import Config, resolve
from lab.engine.executor import Executor, LocalExecutor
from lab.engine.memory import Companion, scratch_bytes, weight_bytes
from lab.engine.options import Options
from lab.engine.speculation.costs import StepCost
from lab.engine.speculation.draft import DraftProposer
from lab.engine.speculation.ngram import NgramProposer
from lab.engine.speculation.settings import Speculation
from lab.engine.speculation.speculator import Proposer, Speculator
from lab.errors import InputError
from lab.kernels.loader import Library
from lab.models.architectures import architecture_of
from lab.models.checkpoint import Checkpoint
from lab.models.tokenizer import Tokenizer


class DraftModel:
    """A draft model, as far as it is known before any weights are fetched."""

    def __init__(self, asked: Speculation, options: Options, library: Library, threads: Threads) -> None:
        assert asked.model is not None
        self.checkpoint = Checkpoint(asked.model, options.trust_remote_code, asked.revision)
        architecture_of(self.checkpoint)
        # Its guesses are of no use unless they are right, and a small model suffers most from int4.
        quantization = asked.quantization or ("int8" if options.quantization else None)
        its_options = replace(
            options, quantization=quantization, max_model_len=None, pipeline_parallel_size=1
        )
        # It takes a long prompt in chunks whatever the real model does.
        self.config = resolve(
            replace(its_options, enable_chunked_prefill=True), self.checkpoint, library, threads
        )

    @property
    def memory(self) -> Companion:
        config, capacity = self.config, self.config.capacity
        weights = weight_bytes(self.checkpoint, config.quantization or config.dtype.chosen)
        scratch = scratch_bytes(self.checkpoint, capacity.tokens, capacity.sequences)
        return Companion(f"the draft model {config.model}", weights + scratch, config.cache_bytes_per_token)

    def check_vocabulary(self, target: Config, tokenizer: Tokenizer) -> None:
        """Refuse a draft model whose token ids mean something else. Every guess would be wrong."""
        its_own = Tokenizer(self.checkpoint.folder, self.checkpoint.trust_remote_code)
        if its_own.is_present and tokenizer.is_present:
            # The sizes may differ: models of one family pad their vocabularies differently.
            ours, theirs = tokenizer.as_transformers().get_vocab(), its_own.as_transformers().get_vocab()
        else:
            ours, theirs = (dict.fromkeys(range(config.shape.vocabulary)) for config in (target, self.config))
        if ours != theirs:
            raise InputError(
                f"The draft model {self.config.model} has another vocabulary than {target.model}: "
                f"of {len(theirs):,} and {len(ours):,} tokens, {len(ours.items() & theirs.items()):,} are the same. "
                'Choose one of the same family, or use "method": "ngram".',
                "speculative_config",
            )

    def load(self, target: Config, library: Library) -> DraftProposer:
        capacity = replace(
            self.config.capacity,
            logit_rows=self.config.capacity.sequences,
            context=min(target.capacity.context, self.config.shape.context),
            blocks=target.capacity.blocks,
        )
        # The two models take turns on the same threads.
        executor = LocalExecutor(library, self.checkpoint, replace(self.config, capacity=capacity))
        vocabulary = min(target.shape.vocabulary, self.config.shape.vocabulary)
        return DraftProposer(executor, capacity, vocabulary, target.prefix_caching)


def load_speculator(
    asked: Speculation, draft: DraftModel | None, config: Config, executor: Executor, library: Library
) -> Speculator:
    lengths = asked.prompt_lookup_min, asked.prompt_lookup_max
    proposer: Proposer = draft.load(config, library) if draft else NgramProposer(*lengths)
    cost = StepCost.measure(executor, config.capacity)
    return Speculator(proposer, asked.num_speculative_tokens, cost, config.capacity)
