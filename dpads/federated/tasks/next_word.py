"""Next-word prediction, as in Gboard."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data import text
from dpads.data.storage.sources import Data, require_apart
from dpads.data.table import digest_of
from dpads.data.users import is_held_out
from dpads.errors import InputError, require_choice
from dpads.federated import recipes
from dpads.federated.central import train_centrally
from dpads.federated.population import Population
from dpads.federated.rounds import Rounds
from dpads.federated.settings import FederatedSettings
from dpads.federated.tasks.base import Loss, Metrics, Task, held_out_users
from dpads.models.next_word import PRESETS, NextWordLSTM, cross_entropy
from dpads.models.next_word_adapter import RANK, NextWordAdapter, copy_with_new_words
from dpads.models.ngram import Trigram
from dpads.privacy.statements.statement import Statement
from dpads.runs.folder import Release
from dpads.runs.parent import Parent, ParentSource
from dpads.runs.provenance import is_trained, mark_trained, seed_keras
from dpads.runs.released.language_model import LanguageModel, WordScorer
from dpads.runs.released.vocabulary import DiscoveredVocabulary

log = logging.getLogger(__name__)


class NextWordTask(Task):
    """Next-word prediction on rows of `Vocabulary.encode`. The loss is a mean over tokens.

    Args:
        model: by default a new one of the `preset`, or the earlier run's.
        public_text: for the vocabulary, for pre-training and for the n-gram baseline.
        vocabulary: in place of one of `vocabulary_size` from the public text. It must be public.
        pretrain_epochs: on the public text. A run that starts from another is not pre-trained.
        user_column, text_column: of the users' text.
        vocabulary_from: what `discover_words` returned, or its folder. Its words are added to the
            vocabulary, and its cost to this run's. The released model is then a new, larger one.
        train: "all" weights, an "adapter" or the output "bias". By default it is all, unless no
            `model` is given and a recipe finds the devices too few for that.
    """

    name = "gboard"
    vectorizable = False  # Each device skips another number of padded positions.
    _new_counts = np.zeros(0)  # Of the words that this run adds to the vocabulary.

    def __init__(
        self,
        model: NextWordLSTM | None = None,
        loss: Loss | None = None,
        *,
        public_text: Data | None = None,
        vocabulary: text.Vocabulary | None = None,
        preset: str = "small",
        vocabulary_size: int | None = None,
        pretrain_epochs: float = 1.0,
        user_column: str = "user",
        text_column: str = "text",
        vocabulary_from: ParentSource | None = None,
        train: str | None = None,
    ) -> None:
        super().__init__(model, loss)
        require_choice("The preset", preset, PRESETS)
        require_choice("The part to train", train or "all", recipes.NEXT_WORD_PARTS)
        self._used = [] if vocabulary_from is None else [Parent.open(vocabulary_from, "same")]
        self._discovered = [DiscoveredVocabulary.of(run.release, "words") for run in self._used]
        self._asked_part, self._part, self._makes_model = train, train or "all", model is None
        self._recipe: FederatedSettings | None = None
        self._public_tokens: int | None = None  # How many of the tokens were not discovered.
        self.vocabulary: Any = vocabulary
        self._public_text, self._preset, self._columns = (
            public_text,
            preset,
            (user_column, text_column),
        )
        self._size = vocabulary_size or getattr(model, "vocabulary_size", PRESETS[preset][0])
        self._pretrain_epochs = 0 if public_text is None else pretrain_epochs

    def batch_loss(self, examples: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(cross_entropy(*self.model.next_tokens(examples)))

    def start_from(self, release: Release) -> None:
        self.vocabulary, self._pretrain_epochs = super().start_from(release).vocabulary, 0
        self._public_tokens = release.settings.get("public_tokens")

    def read(
        self, data: Any, validation_data: Any, holdout: float | None
    ) -> tuple[Population, Any]:
        self._read_public_text(data)
        self._add_discovered_words()
        if isinstance(data, Population):
            return super().read(data, validation_data, holdout)
        users = text.read_user_text(data, self.vocabulary, *self._columns)
        self.source_digest = digest_of([users.users, users.sentences])
        share = held_out_users(validation_data, holdout)
        held = is_held_out(users.users, share)
        train, test = users.select(~held), users.select(held)
        if validation_data is not None:
            test = text.read_user_text(validation_data, self.vocabulary, *self._columns)
        scored = self._public_tokens or len(self.vocabulary)
        has_words = ((test.sentences > text.END) & (test.sentences < scored)).any()
        if not has_words and (share or validation_data is not None):
            log.warning(
                "The evaluation users have no word of the vocabulary, so there are no metrics."
            )
        return Population(train.sentences, train.sizes), test.sentences if has_words else None

    def build(self, population: int, seed: int | None) -> None:
        seed_keras(seed)
        known = len(self.vocabulary) - self._new_counts.size
        first = self._lstm or NextWordLSTM.preset(self._preset, known)
        if first.vocabulary_size != known:
            raise InputError(
                f"The model is for {first.vocabulary_size:,} tokens, and the vocabulary has "
                f"{known:,}."
            )
        self.model = self._first_model = first
        if self._new_counts.size:
            self.model = NextWordLSTM(len(self.vocabulary), first.embedding_dim, first.units)
            mark_trained(self.model, is_trained(first))
        self._recipe, self._part = None, self._asked_part or "all"
        self._freeze()

    def choose_recipe(self, population: int, mu: float) -> None:
        is_blank = not (self._pretrain_epochs or is_trained(self.model))  # Nothing to adapt.
        if self._asked_part is None and self._makes_model and not is_blank:
            self._part = recipes.next_word_part(population, mu, self.model.count_params())
            self._freeze()
        self._recipe = recipes.next_word_recipe(population, mu, self._part)

    def default_settings(self) -> FederatedSettings:
        return self._recipe or recipes.next_word_rates(self._part)

    def pretrain(self, seed: int | None, verbose: bool) -> None:
        first, lstm = self._first_model, self._lstm
        if epochs := self._pretrain_epochs:
            task = self if first is self.model else NextWordTask(first)
            train_centrally(task, self._public, epochs, public=True, seed=seed, verbose=verbose)
        if first is not lstm:
            copy_with_new_words(first, lstm, self._new_counts)
        if isinstance(self.model, NextWordAdapter):
            self.model.align()

    def pretrained_weights(self) -> Sequence[tf.Variable]:
        return self.model.non_trainable_weights if isinstance(self.model, NextWordAdapter) else ()

    def spent_before(self) -> Sequence[Parent]:
        return self._used

    def assumptions(self) -> list[str]:
        return ["The text for the vocabulary and for pre-training is public."]

    def identity(self) -> dict[str, str]:
        public = digest_of([self._public]), self.vocabulary.digest(), self._pretrain_epochs
        return {"public text": repr(public)}

    def evaluator(self, rounds: Rounds, held_out: Any) -> Callable[[], Metrics] | None:
        if held_out is None:
            return None
        return partial(WordScorer(self.model, self._public_tokens), held_out)

    def release(self, privacy: Statement, settings: dict[str, Any]) -> LanguageModel:
        own: dict[str, Any] = {
            "pretrain_epochs": self._pretrain_epochs,
            "columns": list(self._columns),
        }
        if self._public_tokens:
            own["public_tokens"] = self._public_tokens
        if isinstance(self.model, NextWordAdapter):
            own["trained"], self.model = self._part, self.model.merge()
        return LanguageModel(self.model, self.vocabulary, privacy, settings | own)

    def baselines(self, held_out: np.ndarray) -> Metrics:
        if not len(self._public):
            return {}
        known = self._public_tokens or len(self.vocabulary)
        public, typed = (np.where(s < known, s, text.UNKNOWN) for s in (self._public, held_out))
        return {"ngram_accuracy": Trigram(public, known).accuracy(typed)}

    @property
    def _lstm(self) -> Any:
        return self.model.lstm if isinstance(self.model, NextWordAdapter) else self.model

    def _freeze(self) -> None:
        if self._part == "bias":
            self.model = NextWordAdapter(self.model)
        elif self._part == "adapter":
            self.model = NextWordAdapter(self.model, RANK, self._new_counts.size)

    def _add_discovered_words(self) -> None:
        known = set(self.vocabulary.tokens)
        found = (
            pair for run in self._discovered for pair in zip(run.words, run.counts, strict=True)
        )
        counts = {word: count for word, count in found if word not in known}
        self._new_counts = np.array(list(counts.values()), float)
        if counts:
            self._public_tokens = self._public_tokens or len(self.vocabulary)
            self.vocabulary = text.Vocabulary((*self.vocabulary.tokens, *counts))

    def _read_public_text(self, private: Any) -> None:
        sentences = []
        if self._public_text is not None:
            if not (isinstance(private, Population) or hasattr(private, "client_ids")):
                require_apart(private, self._public_text, "is both private and public text")
            sentences = text.read_public_text(self._public_text)
        if self.vocabulary is None:
            if self._public_text is None:
                raise InputError(
                    "Give --public-text: a vocabulary made from users' text would leak it."
                )
            self.vocabulary = text.Vocabulary.from_public(sentences, self._size)
        self._public = self.vocabulary.encode(sentences)
