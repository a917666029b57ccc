"""Private federated training, in this process or on TensorFlow Federated."""

from typing import TYPE_CHECKING

from dpads.lazy import lazy_names

if TYPE_CHECKING:
    from dpads.data.apps.app_records import read_requests
    from dpads.data.apps.signals import Requests
    from dpads.data.images import read_images
    from dpads.data.text import Vocabulary, read_public_text, read_user_text
    from dpads.federated.central import train_centrally
    from dpads.federated.clients.algorithms import PPSGD, BlurLus, FedDPA, FedSAM, LocalOnly
    from dpads.federated.clients.base import LocalSGD, LocalWork, Personalized
    from dpads.federated.clients.personal_scores import PersonalScorer
    from dpads.federated.discovery import discover_ids, discover_words
    from dpads.federated.personal import PersonalTrainer
    from dpads.federated.population import Population
    from dpads.federated.rounds import Rounds
    from dpads.federated.runtimes.process import PrivateMean, learning_process
    from dpads.federated.runtimes.worker import tff_runtime
    from dpads.federated.servers import server_optimizer
    from dpads.federated.settings import FederatedSettings
    from dpads.federated.simulation import simulate
    from dpads.federated.tasks.ads import AdsTask
    from dpads.federated.tasks.apps import AppTask
    from dpads.federated.tasks.base import Task
    from dpads.federated.tasks.images import ImageTask, image_devices
    from dpads.federated.tasks.next_word import NextWordTask
    from dpads.federated.trainer import FederatedTrainer
    from dpads.models.app_selector import AppSelector
    from dpads.models.cnn import make_cnn
    from dpads.models.next_word import NextWordLSTM
    from dpads.privacy.accounting.blt import Blt
    from dpads.privacy.round_plan import AdaptiveClip, RoundPlan
    from dpads.runs.checkpoint import open_run
    from dpads.runs.released.app_model import Decider, app_metrics, most_recent, most_used
    from dpads.runs.released.image_model import require_fit

__all__ = [
    "PPSGD",
    "AdaptiveClip",
    "AdsTask",
    "AppSelector",
    "AppTask",
    "Blt",
    "BlurLus",
    "Decider",
    "FedDPA",
    "FedSAM",
    "FederatedSettings",
    "FederatedTrainer",
    "ImageTask",
    "LocalOnly",
    "LocalSGD",
    "LocalWork",
    "NextWordLSTM",
    "NextWordTask",
    "PersonalScorer",
    "PersonalTrainer",
    "Personalized",
    "Population",
    "PrivateMean",
    "Requests",
    "RoundPlan",
    "Rounds",
    "Task",
    "Vocabulary",
    "app_metrics",
    "discover_ids",
    "discover_words",
    "image_devices",
    "learning_process",
    "make_cnn",
    "most_recent",
    "most_used",
    "open_run",
    "read_images",
    "read_public_text",
    "read_requests",
    "read_user_text",
    "require_fit",
    "server_optimizer",
    "simulate",
    "tff_runtime",
    "train_centrally",
]

__getattr__ = lazy_names(
    __name__,
    {
        "data.apps.app_records": ("read_requests",),
        "data.apps.signals": ("Requests",),
        "data.images": ("read_images",),
        "data.text": ("Vocabulary", "read_public_text", "read_user_text"),
        "federated.central": ("train_centrally",),
        "federated.clients.algorithms": ("PPSGD", "BlurLus", "FedDPA", "FedSAM", "LocalOnly"),
        "federated.clients.base": ("LocalSGD", "LocalWork", "Personalized"),
        "federated.clients.personal_scores": ("PersonalScorer",),
        "federated.discovery": ("discover_ids", "discover_words"),
        "federated.personal": ("PersonalTrainer",),
        "federated.population": ("Population",),
        "federated.rounds": ("Rounds",),
        "federated.runtimes.process": ("PrivateMean", "learning_process"),
        "federated.runtimes.worker": ("tff_runtime",),
        "federated.servers": ("server_optimizer",),
        "federated.settings": ("FederatedSettings",),
        "federated.simulation": ("simulate",),
        "federated.tasks.ads": ("AdsTask",),
        "federated.tasks.apps": ("AppTask",),
        "federated.tasks.base": ("Task",),
        "federated.tasks.images": ("ImageTask", "image_devices"),
        "federated.tasks.next_word": ("NextWordTask",),
        "federated.trainer": ("FederatedTrainer",),
        "models.app_selector": ("AppSelector",),
        "models.cnn": ("make_cnn",),
        "models.next_word": ("NextWordLSTM",),
        "privacy.accounting.blt": ("Blt",),
        "privacy.round_plan": ("AdaptiveClip", "RoundPlan"),
        "runs.checkpoint": ("open_run",),
        "runs.released.app_model": ("Decider", "app_metrics", "most_recent", "most_used"),
        "runs.released.image_model": ("require_fit",),
    },
)


def __dir__() -> list[str]:
    return [*__all__]
