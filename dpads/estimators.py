"""scikit-learn estimators over the linear model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from dpads.data.column import Column
from dpads.data.formats.cells import plain
from dpads.data.schema import Schema, name_key
from dpads.errors import InputError, require_between, require_choice
from dpads.linear.model import USUAL_CROSSES, LinearModel
from dpads.methods.hybrid_plus import HybridPlus
from dpads.privacy.statements.statement import CLASS_NAMES, EARLIER_STEPS, Statement
from dpads.runs.budget import BudgetSource
from dpads.runs.released.ad_model import Run


class _PrivateEstimator(BaseEstimator):
    def __init__(
        self,
        epsilon: float | None = None,
        *,
        delta: float | None = None,
        public: Sequence[str] = (),
        user: str | None = None,
        budget: BudgetSource | None = None,
        crosses: int = USUAL_CROSSES,
        random_state: int | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.public = public
        self.user = user
        self.budget = budget
        self.crosses = crosses
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A fitted estimator is pickled without its seed, which would undo the noise."""
        state = super().__getstate__()
        return state | {"random_state": None} if hasattr(self, "run_") else state

    @property
    def privacy_(self) -> Statement:
        """The guarantee of the last `fit`."""
        check_is_fitted(self)
        return self.run_.privacy

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "run_")

    def _fit(self, X: Any, y: np.ndarray, label: Column, uncovered: Sequence[str] = ()) -> None:
        """If it fails, as when its budget refuses it, the model that was paid for before stays."""
        before = dict(vars(self))
        try:
            self.run_ = self._trained(self._frame(X, reset=True), y, label, uncovered)
        except BaseException:
            self.__dict__ = before
            raise

    def _trained(
        self, rows: pd.DataFrame, y: np.ndarray, label: Column, uncovered: Sequence[str]
    ) -> Run:
        check_consistent_length(rows, y)
        while name_key(label.name) in map(name_key, rows):
            label = replace(label, name=f"{label.name}0")
        schema = Schema((label, *self._columns(rows)))
        model = LinearModel(schema, self.crosses)
        trainer = HybridPlus(model, self.epsilon, self.delta, seed=self.random_state)
        rows.insert(0, label.name, y)
        run = trainer.fit(rows, verbose=False, budget=self.budget)
        uncovered = (*run.privacy.not_covered, EARLIER_STEPS, *uncovered)
        # Estimators get pickled and passed on, so this one keeps only what a release holds.
        return Run(run.model, run.schema, replace(run.privacy, not_covered=uncovered), run.settings)

    def _predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.asarray(self.run_.predict(self._frame(X, reset=False)), float).ravel()

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Columns without names are called x0, x1 and so on. An array's are numbers."""
        if not isinstance(X, pd.DataFrame) and hasattr(X, "__arrow_c_stream__"):
            X = _from_arrow(pa.table(X))
        is_frame = isinstance(X, pd.DataFrame)
        checks = {"dtype": "numeric", "ensure_all_finite": "allow-nan"}
        if (
            isinstance(X, np.ndarray)
            and X.dtype == object
            and any(isinstance(x, str) for x in X.flat)
        ):
            raise InputError(
                "An array must hold numbers. Pass text in a DataFrame; in a Pipeline, call "
                'set_output(transform="pandas").'
            )
        X = validate_data(self, X, reset=reset, skip_check_array=is_frame, **checks)
        unnamed = [f"x{place}" for place in range(self.n_features_in_)]
        frame = X.reset_index(drop=True) if is_frame else pd.DataFrame(X.astype(float))
        frame = frame.set_axis(list(getattr(self, "feature_names_in_", unnamed)), axis=1)
        if reset:
            self._flags = [name for name, own in frame.dtypes.items() if types.is_bool_dtype(own)]
        for name, dtype in frame.dtypes.items():
            if name in self._flags and types.is_numeric_dtype(dtype):  # 1 is another id than true.
                frame[name] = frame[name].astype("boolean")
            elif isinstance(getattr(dtype, "categories", None), pd.IntervalIndex):
                frame[name] = frame[name].cat.rename_categories(str)
        return frame

    def _columns(self, rows: pd.DataFrame) -> list[Column]:
        given = () if self.public is None else self.public
        public = [given] if isinstance(given, str) else list(given)
        for name in public:
            require_choice("A public column", name, list(rows))
        if self.user is not None:
            require_choice("user", self.user, list(rows))
        columns = []
        for name, dtype in rows.dtypes.items():
            column = Column(name, "user") if name == self.user else column_of(name, dtype)
            columns.append(replace(column, role="public") if name in public else column)
            if column.kind == "time" and name not in public:
                raise InputError(
                    f"{name} holds times, which are no feature, and help the fit only if they are "
                    "public. Add it to public=, drop it, or turn it into numbers such as the hour."
                )
        return columns


def _from_arrow(table: pa.Table) -> pd.DataFrame:
    """Lists keep their Arrow types, which tell what they are. Categories become strings."""

    def series(column: pa.Array) -> Any:
        if pa.types.is_dictionary(column.type):
            return plain(column).cast(pa.large_string()).to_pandas()
        is_list = pa.types.is_nested(column.type)
        return column.to_pandas(types_mapper=pd.ArrowDtype if is_list else None)

    columns = (series(column.combine_chunks()) for column in table.columns)
    return pd.concat(columns, axis=1, keys=table.column_names)


def column_of(name: str, dtype: Any) -> Column:
    """A sensitive column of the kind that this dtype stands for. No value has a say."""
    arrow = getattr(dtype, "pyarrow_dtype", pa.null())
    if pa.types.is_fixed_size_list(arrow) and pa.types.is_floating(arrow.value_type):
        return Column(name, "vector", size=arrow.list_size)
    if pa.types.is_nested(arrow):  # The reader refuses one that is no list.
        return Column(name, "tokens")
    if dtype.kind == "M":
        return Column(name, "time")
    if dtype.kind in "mc":
        raise InputError(f"Column {name} has the dtype {dtype}. Turn it into real numbers.")
    is_number = types.is_numeric_dtype(dtype) and not types.is_bool_dtype(dtype)
    return Column(name, "numeric" if is_number else "categorical")


class PrivateClassifier(ClassifierMixin, _PrivateEstimator):
    """The default model for two classes, as a scikit-learn estimator. Every `fit` spends epsilon.

    Args:
        epsilon: of each fit. By default it is the planned share of the `budget`.
        public: the columns that need no protection. The others and y are protected.
        user: the column of users' ids. All rows of one user are then protected together.
        budget: a `Budget`, or its file, to which every fit is charged.
        crosses: the most crosses of columns that the fit may add.
        random_state: repeats a fit. The guarantee then holds only while it is secret.

    Attributes:
        classes_: 0 and 1, False and True, or else the two values of y.
        privacy_: the `Statement` of the last fit.
        run_: the `Run`, which can be saved, explained and exported.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        y = _targets(y, dtype=None)
        check_classification_targets(y)
        is_fixed = y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all()
        classes = np.array([0, 1], y.dtype) if is_fixed else np.unique(y)
        if classes.size != 2:
            raise InputError(
                "Only binary classification is supported. y must hold 0 and 1, or two other "
                f"classes, and it has {classes.size}."
            )
        self._fit(X, y == classes[1], Column("y", "label"), () if is_fixed else [CLASS_NAMES])
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, 2], in the order of `classes_`."""
        chances = self._predict(X)
        return np.stack([1 - chances, chances], 1)

    def predict(self, X: Any) -> np.ndarray:
        """The more likely class."""
        places = self.predict_proba(X).argmax(1)
        return self.classes_[places]


class PrivateRegressor(RegressorMixin, _PrivateEstimator):
    """The default model for an amount. It takes the arguments of `PrivateClassifier`, and:

    Args:
        max: a larger y counts as this. The noise is scaled to the range, so choose it without
            looking at the data.
        min: a smaller y counts as this. By default it is 0, and a negative y is refused.

    Attributes:
        privacy_: the `Statement` of the last fit.
        run_: the `Run`, whose predictions are of y less `min`.
    """

    def __init__(
        self,
        epsilon: float | None = None,
        *,
        max: float | None = None,
        min: float | None = None,
        delta: float | None = None,
        public: Sequence[str] = (),
        user: str | None = None,
        budget: BudgetSource | None = None,
        crosses: int = USUAL_CROSSES,
        random_state: int | None = None,
    ) -> None:
        super().__init__(
            epsilon,
            delta=delta,
            public=public,
            user=user,
            budget=budget,
            crosses=crosses,
            random_state=random_state,
        )
        self.max = max
        self.min = min

    def fit(self, X: Any, y: Any) -> Self:
        y = _targets(y, dtype=float)
        if self.max is None:
            raise InputError(
                "PrivateRegressor needs the range of y, such as max=100, or min=-5, max=5. The "
                "noise is scaled to it, so it must be chosen without looking at the data."
            )
        low = self.min or 0
        require_between("min", low, -1e15, 1e15)
        require_between("max", self.max, low + 1e-9, low + 1e15)
        if self.min is None and (y < 0).any():
            raise InputError("y has negative values. Pass min, chosen without looking at the data.")
        label = Column("y", "label", type="value", max=float(self.max - low))
        self._fit(X, y.clip(low, self.max) - low, label)
        self.run_.settings["min"] = float(low)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The expected y."""
        return self._predict(X) + self.run_.settings["min"]


def _targets(y: Any, dtype: type | None) -> np.ndarray:
    if y is None:
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    return column_or_1d(check_array(y, dtype=dtype, ensure_2d=False, input_name="y"), warn=True)
