"""Personalized training of any task: each device's own model, scored on its own examples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dpads.errors import InputError, refuse_keywords, require_positive
from dpads.federated.clients.algorithms import PPSGD, make_client
from dpads.federated.clients.base import ClientUpdate, LocalSGD, Personalized
from dpads.federated.clients.output_layer import output_layer
from dpads.federated.clients.personal_ad_scores import PersonalAdScorer
from dpads.federated.clients.personal_scores import PersonalScorer
from dpads.federated.population import Population
from dpads.federated.settings import DEFAULTS, FederatedSettings
from dpads.federated.tasks.ads import AdsTask
from dpads.federated.tasks.base import Metrics, Task
from dpads.federated.tasks.images import ImageTask
from dpads.federated.trainer import FederatedTrainer

_HELD_OUT = 0.2
_ADS_RATE, _ADS_CLIP = 2.5, 0.25  # Over those that the ads task derives from its model.


class PersonalTrainer(FederatedTrainer):
    """A `FederatedTrainer` whose metrics are of each device's own model on its own examples.

    In `fit`, `holdout` is the share of every device's examples, by default 0.2, and
    `validation_data` is a `Population` of the same devices. The release is the shared model.

    Args:
        client: a client update, or an algorithm's name, such as "ppsgd" or "feddpa". A name takes
            the learning rate and the clip norm from the settings, or from the task's defaults.
        fine_tune: score after one more turn of local SGD, at this learning rate, or at the
            client's if it is True.
        own: a named algorithm's own settings, such as `threshold`.
    """

    def __init__(
        self,
        task: Task,
        settings: FederatedSettings | None = None,
        client: str | ClientUpdate | Personalized = "ppsgd",
        seed: int | None = None,
        *,
        fine_tune: bool | float = False,
        **own: Any,
    ) -> None:
        if not isinstance(fine_tune, bool):
            require_positive("The rate of fine-tuning", fine_tune)
        settings, self._asked, self._own = settings or FederatedSettings(), client, own
        if isinstance(client, str):  # It is made again once the model gives its defaults.
            client = make_client(client, settings, **own)
        else:
            refuse_keywords(type(self).__name__, own)
        if fine_tune is True and not hasattr(client, "learning_rate"):
            raise InputError("This client has no learning rate. Pass one as fine_tune.")
        self._fine_tune = fine_tune
        super().__init__(task, settings, client, seed)

    @property
    def _wants_recipe(self) -> bool:
        return False  # A task's recipe may give a device one turn, in which it learns little.

    @property
    def _usual_settings(self) -> FederatedSettings:
        return DEFAULTS["personalized ads" if isinstance(self.task, AdsTask) else self.task.name]

    def _default_settings(self) -> FederatedSettings:
        own: Any = self.task.default_settings()
        if not isinstance(self.task, AdsTask):
            return own
        rate, clip_norm = own.client_learning_rate * _ADS_RATE, own.clip_norm * _ADS_CLIP
        return replace(self._usual_settings, client_learning_rate=rate, clip_norm=clip_norm)

    def _read(
        self, data: Any, validation_data: Any, holdout: float | None
    ) -> tuple[Population, Population]:
        if not isinstance(validation_data, Population | None):
            raise InputError("Here the evaluation data is a Population of the same devices.")
        devices = self.task.read(data, None, 0.0)[0]
        if validation_data is not None:
            return devices, validation_data
        return devices.split(_HELD_OUT if holdout is None else holdout)

    def _client(self, settings: Any, devices: Population) -> ClientUpdate | Personalized:
        client = self._asked
        if isinstance(client, str):
            client = make_client(client, settings, self._default_settings(), **self._own)
        if isinstance(client, PPSGD) and client.output == PPSGD.output:
            client = replace(client, output=output_layer(self.task, devices))
        return client

    def _evaluator(self, held_out: Population) -> Callable[[], Metrics] | None:
        if not held_out.sizes.any():
            return None
        client: Any = self.rounds.client
        rate = client.learning_rate if self._fine_tune is True else self._fine_tune
        scorer = PersonalAdScorer if isinstance(self.task, AdsTask) else PersonalScorer
        return scorer(self.rounds, held_out, LocalSGD(rate) if rate else None)

    def _baselines(self, held_out: Population) -> Metrics:
        return self.task.baselines(held_out) if isinstance(self.task, ImageTask) else {}
