from .data.ads.reader import prepare as prepare
from .data.column import Column as Column
from .data.schema import Schema as Schema
from .errors import InputError as InputError
from .estimators import PrivateClassifier as PrivateClassifier, PrivateRegressor as PrivateRegressor
from .evaluation.evaluate import Evaluation as Evaluation, evaluate as evaluate
from .linear.model import LinearModel as LinearModel
from .methods.calibration import calibrate as calibrate
from .methods.from_totals import fit_totals as fit_totals
from .methods.hybrid import DPSGD as DPSGD, Hybrid as Hybrid, LabelDP as LabelDP
from .methods.hybrid_plus import HybridPlus as HybridPlus, NonPrivate as NonPrivate
from .models.ads import FactorizationMachine as FactorizationMachine, TwoTowerMLP as TwoTowerMLP
from .models.dcn import DeepCrossNetwork as DeepCrossNetwork
from .models.deepfm import DeepFM as DeepFM
from .models.tower import Tower as Tower
from .neural.clipping.rules import register_rule as register_rule
from .neural.schedule import Optimization as Optimization
from .privacy.statements.statement import Statement as Statement
from .reports.card import write_card as write_card
from .reports.explanation import explain as explain
from .runs.budget import Budget as Budget
from .runs.released.ad_model import Run as Run
from .runs.released.app_model import AppModel as AppModel
from .runs.released.base import ReleasedModel as ReleasedModel
from .runs.released.keras_models import ImageModel as ImageModel
from .runs.released.language_model import LanguageModel as LanguageModel
from .runs.released.loading import load as load
from .sweeps.tuning import tune as tune
from .totals.plan import TotalsPlan as TotalsPlan
from .totals.planner import plan_totals as plan_totals

__version__: str
