"""The loop's body: schedule, run the model, sample. `LLM` and the server both drive it."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from random import Random

from lab.cpu.resources import choose_threads
from lab.engine import sampler
from lab.engine.cache import BlockPool
from lab.engine.config import resolve
from lab.engine.defaults import sampling_defaults
from lab.engine.detokenizer import Detokenizer
from lab.engine.executor import Executor, LocalExecutor, chunk_of
from lab.engine.grammar import Grammars
from lab.engine.line import join_as_one_request
from lab.engine.options import Options
from lab.engine.params import SamplingParams
from lab.engine.pool_sampler import NO_TOKEN, Draw, PoolSampler
from lab.engine.scheduler import Scheduler
from lab.engine.sequence import Sequence
from lab.engine.speculation.loading import DraftModel, load_speculator
from lab.engine.speculation.settings import read_speculation
from lab.engine.speculation.speculator import GuessCounts, Speculator
from lab.engine.split import placement
from lab.engine.split.pipeline import Pipeline
from lab.engine.split.ranks import Ranks
from lab.errors import InputError
from lab.kernels.loader import Library, load
from lab.models.architectures import architecture_of
from lab.models.checkpoint import Checkpoint
from lab.models.model import Chunk, Model
from lab.models.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    """Turns prompts into answers, a step at a time: schedule, execute, sample.

    One thread at a time may call `add`, `abort`, `step` and `reset`; any may call `sequences_for`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: Options,
        library: Library | None = None,
        seats: list[placement.Seat] | None = None,
    ) -> None:
        """`seats` says where the ranks of a split model go, if that has been settled already."""
        threads = choose_threads()
        checkpoint = Checkpoint(model, options.trust_remote_code, options.revision)
        architecture_of(checkpoint)  # Refuse a model before downloading its weights.
        speculation = read_speculation(options.speculative_config)
        if options.is_split:
            seats = seats or placement.find_seats(checkpoint, options)[0]
            threads = placement.threads_beside_ranks(
                threads, has_draft=bool(speculation and speculation.model)
            )
        self.library = library or load(threads=threads)
        draft = None
        if speculation and speculation.model:
            draft = DraftModel(speculation, options, self.library, threads)
        companion = draft.memory if draft else None
        allowances = tuple(seat.allowance for seat in seats or ())
        self.config = config = resolve(options, checkpoint, self.library, threads, companion, allowances)
        for line in config.lines():
            logger.info(line)
        for note in config.notes:
            logger.warning(note)
        if config.dtype.chosen not in (config.dtype.checkpoint, "float32"):
            logger.warning("Casting torch.%s to torch.%s.", config.dtype.checkpoint, config.dtype.chosen)

        self.tokenizer = Tokenizer(checkpoint.folder, options.trust_remote_code, options.chat_template)
        if draft:
            draft.check_vocabulary(config, self.tokenizer)
        # A chat fine-tune may name its end of turn in the tokenizer alone.
        named = checkpoint.end_tokens | self.tokenizer.end_tokens
        self.end_tokens = frozenset(token for token in named if 0 <= token < config.shape.vocabulary)
        # Keywords of `SamplingParams`, for whoever builds one from a request that leaves some out.
        self.sampling_defaults = sampling_defaults(checkpoint, options.generation_config)
        self._seeds = None if options.seed in (None, -1) else Random(str(options.seed))
        self.grammars = Grammars(self.tokenizer, config.shape.vocabulary, self.end_tokens)
        self.sampler = PoolSampler(self.library, self.end_tokens, config.capacity.sequences)
        self.ranks = Ranks(checkpoint, config, seats) if seats else None
        self.executor: Executor = self.ranks or LocalExecutor(self.library, checkpoint, config)
        self.speculator: Speculator | None = None
        if speculation:
            self.speculator = load_speculator(speculation, draft, config, self.executor, self.library)
            logger.info(speculation)
        self.reset()
        # One real step, so that a broken build fails here and not on someone's first request.
        self.executor.execute([Chunk(tokens=[0], start=0, blocks=[0], logits=1)])

    @property
    def model(self) -> Model:
        """The model behind the executor, to look inside. The engine itself never does."""
        if not isinstance(self.executor, LocalExecutor):
            raise InputError("The model is split between other processes. To look inside, load it whole.")
        return self.executor.model

    @property
    def guesses(self) -> GuessCounts:
        """How speculation has fared. All zeros when it is off."""
        return self.speculator.counts if self.speculator else GuessCounts()

    def reset(self) -> None:
        """Forget every sequence and cached prefix. Safe after an interrupt at any point."""
        capacity = self.config.capacity
        self.scheduler = Scheduler(BlockPool(capacity.blocks, self.config.prefix_caching), capacity)
        self._pipeline = None
        if self.speculator:  # A guess follows from the step before, so its steps go one at a time.
            self.speculator.proposer.reset()
        elif self.ranks and self.ranks.stages > 1:
            self._pipeline = Pipeline(self.ranks, self.scheduler)

    def close(self) -> None:
        """End a split model's processes now. Otherwise they end when the engine is dropped."""
        if self.ranks:
            self.ranks.close()

    def check_token_ids(self, ids: Iterable[object], param: str) -> None:
        size = self.config.shape.vocabulary
        for token in ids:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
                raise InputError(f"{param} has the token id {token!r}; ids run from 0 to {size - 1}.", param)

    def sequences_for(self, prompt: list[int], params: SamplingParams) -> list[Sequence]:
        """Check a request, and make its `n` sequences. Nothing is queued yet."""
        context = self.config.capacity.context
        if not prompt:
            raise InputError("The prompt is empty. Give at least one token.", "prompt")
        if len(prompt) + (params.max_tokens != 0) > context:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, and the context of {context} must hold an answer. "
                "Shorten it.",
                "prompt",
            )
        self.check_token_ids(prompt, "prompt")
        self.check_token_ids(params.logit_bias or (), "logit_bias")
        self.check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        if self._seeds and params.seed is None:
            params = replace(params, seed=self._seeds.getrandbits(64))
        prompt = [int(token) for token in prompt]
        stops, skip_special = params.stop_strings, params.skip_special_tokens
        sequences = [
            Sequence(prompt, params, Detokenizer(self.tokenizer, prompt, stops, skip_special), index)
            for index in range(params.n)
        ]
        for sequence in sequences:
            sequence.matcher = self.grammars.matcher(params)
        join_as_one_request(sequences)
        sequences[0].followers = sequences[1:]
        return sequences

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        if not sequence.finish_reason:
            self._finish(sequence, "abort")

    def step(self) -> list[Sequence]:
        """Run one batch, and return the sequences that gained tokens or finished."""
        if self._pipeline:
            planned, logits = self._pipeline.finish_a_step()
            return self._take_in(planned, planned, logits)

        planned = {sequence: chunk_of(sequence, count) for sequence, count in self.scheduler.schedule()}
        if not planned:
            return []
        chunks = self.speculator.with_guesses(planned, self.scheduler.pool) if self.speculator else planned
        logits = self.executor.execute(list(chunks.values()))
        return self._take_in(planned, chunks, logits)

    def _take_in(
        self, planned: dict[Sequence, Chunk], chunks: dict[Sequence, Chunk], logits: sampler.Logits
    ) -> list[Sequence]:
        """Turn a step's logits into tokens. `chunks` is what ran: the `planned` ones, with any guesses."""
        pool = self.scheduler.pool
        draws: list[Draw] = []
        failed = []
        first = 0  # The sequence's first row of logits.
        for sequence, chunk in planned.items():
            pool.advance(sequence, len(chunk.tokens))
            # The row for the last token gives the next one. Any before it are about the prompt.
            is_at_end = sequence.computed == len(sequence.tokens)
            prompt_rows = chunk.logits - (1 if is_at_end else 0)
            if prompt_rows and not self._score_prompt(sequence, logits[first : first + prompt_rows]):
                failed.append(sequence)
            elif is_at_end:
                draws.append(Draw(sequence, first + prompt_rows))
                if sequence.followers:  # Every answer to a prompt draws its first token from the same row.
                    draws += [
                        Draw(other, first + prompt_rows) for other in self.scheduler.share_prompt(sequence)
                    ]
            first += chunks[sequence].logits

        changed = failed + [draw.sequence for draw in draws]
        while draws:  # Once, unless guesses prove right.
            self._extend_each(draws, logits)
            draws = self.speculator.confirmed(draws, pool) if self.speculator else []
        return changed

    def _score_prompt(self, sequence: Sequence, rows: sampler.Logits) -> bool:
        """Record the log-probabilities of the prompt's next tokens. False if that ended the sequence."""
        for row in rows:
            if not sampler.is_finite(row):
                self._fail_for_its_logits(sequence)
                return False
            token, top = sequence.tokens[len(sequence.prompt_logprobs)], sequence.params.prompt_logprobs or 0
            sequence.prompt_logprobs.append(sampler.logprobs(row, token, top, self._token_text))
        return True

    def _extend_each(self, draws: list[Draw], logits: sampler.Logits) -> None:
        for (sequence, row), token in zip(draws, self.sampler.sample(draws, logits), strict=True):
            if token == NO_TOKEN:
                self._fail_for_its_logits(sequence)
            else:
                self._extend(sequence, token, logits[row])

    def _extend(self, sequence: Sequence, token: int, logits: sampler.Logits) -> None:
        """Add a token to an answer, and end the answer if it should."""
        params = sequence.params
        if params.max_tokens == 0:
            return self._finish(sequence, "length")
        may_stop = sequence.is_long_enough
        sequence.tokens.append(token)
        if params.logprobs is not None:
            sequence.logprobs.append(sampler.logprobs(logits, token, params.logprobs, self._token_text))
        if token in self.end_tokens and not params.ignore_eos:
            return self._finish(sequence, "stop")
        if token in (params.stop_token_ids or ()):
            sequence.stop_reason = token
            return self._finish(sequence, "stop")
        sequence.detokenizer.add(token, may_stop)
        length = len(sequence.tokens)
        if matcher := sequence.matcher:
            matcher.advance(token)
            if matcher.error:
                sequence.error = f"The grammar failed part of the way through: {matcher.error}. Simplify it."
                sequence.error_code = "grammar_failed"
                return self._finish(sequence, "error")
        if sequence.detokenizer.stopped or (matcher and not matcher.can_continue):
            sequence.stop_reason = sequence.detokenizer.stop_string
            self._finish(sequence, "stop")
        elif length - sequence.prompt_length == params.max_tokens or length == self.config.capacity.context:
            self._finish(sequence, "length")

    def _fail_for_its_logits(self, sequence: Sequence) -> None:
        dtype = self.config.dtype.chosen
        advice = "Try bfloat16 or float32." if dtype == "float16" else "Check its weights."
        sequence.error = f"The model's logits are not finite in {dtype}. {advice}"
        sequence.error_code = "non_finite_logits"
        self._finish(sequence, "error")

    def _finish(self, sequence: Sequence, reason: str) -> None:
        sequence.detokenizer.finish()
        sequence.finish_reason = reason
        self.scheduler.remove(sequence)

    def _token_text(self, token: int) -> str:
        return self.tokenizer.token_bytes(token).decode(errors="replace")
