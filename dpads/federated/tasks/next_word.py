"""Next-word prediction, as in Gboard."""

import logging
from collections.abc import Sequence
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
from dpads.federated.population import Population
from dpads.federated.task import (
    Devices,
    Loss,
    Metrics,
    Prepared,
    Setup,
    Task,
    held_out_users,
    train_centrally,
)
from dpads.models.next_word import PRESETS, NextWordLSTM, cross_entropy
from dpads.models.next_word_adapter import RANK, NextWordAdapter, copy_with_new_words
from dpads.models.ngram import Trigram
from dpads.privacy.statements.statement import Statement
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
        if vocabulary_from is not None:
            self.vocabularies = [Parent.open(vocabulary_from, "same")]
        self._discovered = [DiscoveredVocabulary.of(v.release, "words") for v in self.vocabularies]
        self.vocabulary: Any = vocabulary
        self._public_tokens: int | None = None  # How many of its tokens were not discovered.
        self._part = train
        self._makes_model = model is None
        self._public_text = public_text
        self._preset = preset
        self._columns = user_column, text_column
        self._size = vocabulary_size or getattr(model, "vocabulary_size", PRESETS[preset][0])
        self._pretrain_epochs = 0 if public_text is None else pretrain_epochs

    @property
    def pretrained_weights(self) -> Sequence[tf.Variable]:
        return self.model.non_trainable_weights if isinstance(self.model, NextWordAdapter) else ()

    def batch_loss(self, examples: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(cross_entropy(*self.model.next_tokens(examples)))

    def read(self, data: Any, validation_data: Any, holdout: float | None) -> Devices:
        """It needs the vocabulary, which `prepare` makes if none was given."""
        if isinstance(data, Population):
            return super().read(data, validation_data, holdout)
        users = text.read_user_text(data, self.vocabulary, *self._columns)
        share = held_out_users(validation_data, holdout)
        held = is_held_out(users.users, share)
        train = users.select(~held)
        test = users.select(held).sentences
        if validation_data is not None:
            test = text.read_user_text(validation_data, self.vocabulary, *self._columns).sentences
        scored = self._public_tokens or len(self.vocabulary)
        has_words = ((test > text.END) & (test < scored)).any()
        if not has_words and (share or validation_data is not None):
            log.warning(
                "The evaluation users have no word of the vocabulary, so there are no metrics."
            )
        population = Population(train.sentences, train.sizes, train.users)
        digest = digest_of([users.users, users.sentences])
        return Devices(population, test if has_words else None, digest)

    def prepare(self, setup: Setup) -> Prepared:
        epochs = 0 if setup.parent else self._pretrain_epochs
        if setup.parent:
            self.vocabulary = self._start_from(setup.parent).vocabulary
            self._public_tokens = setup.parent.settings.get("public_tokens")
        public = self._read_public_text(setup.data)
        new_counts = self._add_discovered_words()
        devices = self.read(setup.data, setup.validation_data, setup.holdout)
        seed_keras(setup.seed)
        first, lstm = self._lstms(new_counts.size)

        part = self._part or "all"
        defaults = recipes.next_word_rates(part)
        if setup.wants_recipe:
            facts = setup.reached_count(devices), setup.mu(devices)
            can_adapt = epochs or is_trained(lstm)
            if self._part is None and self._makes_model and can_adapt:
                part = recipes.next_word_part(*facts, lstm.count_params())
            defaults = recipes.next_word_recipe(*facts, part)
        if part == "all":
            model = lstm
        elif part == "adapter":
            model = NextWordAdapter(lstm, RANK, new_counts.size)
        else:
            model = NextWordAdapter(lstm)
        self.model = model

        def pretrain(verbose: bool) -> None:
            if epochs:
                task = self if first is model else NextWordTask(first)
                train_centrally(task, public, epochs, public=True, seed=setup.seed, verbose=verbose)
            if first is not lstm:
                copy_with_new_words(first, lstm, new_counts)
            if model is not lstm:
                model.align()

        def release(privacy: Statement, settings: dict[str, Any]) -> LanguageModel:
            settings = settings | {"pretrain_epochs": epochs, "columns": list(self._columns)}
            if self._public_tokens:
                settings["public_tokens"] = self._public_tokens
            if model is not lstm:
                settings["trained"] = part
                self.model = model.merge()
            return LanguageModel(self.model, self.vocabulary, privacy, settings)

        return Prepared(
            devices,
            defaults,
            release,
            evaluate=WordScorer(model, self._public_tokens),
            baselines=partial(self._baselines, public) if len(public) else None,
            pretrain=pretrain,
            assumptions=["The text for the vocabulary and for pre-training is public."],
            identity={"public text": repr((digest_of([public]), self.vocabulary.digest(), epochs))},
        )

    def _read_public_text(self, private: Any) -> np.ndarray:
        """Its encoded sentences. It gives the vocabulary, if there is none."""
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
        return self.vocabulary.encode(sentences)

    def _add_discovered_words(self) -> np.ndarray:
        """Returns the noisy counts of those that the vocabulary lacked."""
        known = set(self.vocabulary.tokens)
        found = [each for v in self._discovered for each in zip(v.words, v.counts, strict=True)]
        counts = {word: count for word, count in found if word not in known}
        if counts:
            self._public_tokens = self._public_tokens or len(self.vocabulary)
            self.vocabulary = text.Vocabulary((*self.vocabulary.tokens, *counts))
        return np.array(list(counts.values()), float)

    def _lstms(self, new_words: int) -> tuple[NextWordLSTM, NextWordLSTM]:
        """The first model, and the one with room for the new words: the same if there are none."""
        known = len(self.vocabulary) - new_words
        given = self.model.lstm if isinstance(self.model, NextWordAdapter) else self.model
        first = given or NextWordLSTM.preset(self._preset, known)
        if first.vocabulary_size != known:
            raise InputError(
                f"The model is for {first.vocabulary_size:,} tokens, and the vocabulary has "
                f"{known:,}."
            )
        if not new_words:
            return first, first
        larger = NextWordLSTM(len(self.vocabulary), first.embedding_dim, first.units)
        mark_trained(larger, is_trained(first))
        return first, larger

    def _baselines(self, public: np.ndarray, held_out: np.ndarray) -> Metrics:
        known = self._public_tokens or len(self.vocabulary)
        public, typed = (np.where(s < known, s, text.UNKNOWN) for s in (public, held_out))
        return {"ngram_accuracy": Trigram(public, known).accuracy(typed)}
