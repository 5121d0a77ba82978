"""The settings of a training, validated once. Each is a flag of `train` and a keyword of the estimators.

None stands for a value that follows from the data, from the model's defaults, or from an earlier model.
"""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hashweave.errors import InputError, setting
from hashweave.sizes import parse_size

DEFAULT_LABEL = "label"
DEFAULT_BUDGET = 64_000_000


def _as_names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [f"{column}:{separator}" for column, separator in value.items()]
    return [str(name) for name in ([value] if np.ndim(value) == 0 else value)]


def _as_widths(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else np.atleast_1d(value).tolist()


def _as_bytes(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _as_encoding(name: str) -> str:
    try:
        "".encode(name)  # which refuses codecs that are not for text, such as hex
    except LookupError:
        raise ValueError("it must name a text encoding, such as cp1252 or utf-16") from None
    return codecs.lookup(name).name


_Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
_Count = Annotated[int, Field(ge=1)]
_Width = Annotated[int, Field(ge=1, le=2**14)]
_Widths = Annotated[list[_Width], Field(min_length=1), BeforeValidator(_as_widths)]
_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def given(self) -> dict[str, Any]:
        """Return the settings that were not left to their defaults."""
        return self.model_dump(mode="json", exclude_unset=True)


class DataConfig(_Settings):
    """How to read the input, and what to predict of it."""

    task: str = "classify"
    label: str | tuple[str, ...] | None = None  # text may name several, between commas
    classes: _Names = ()
    loss: Literal["squared", "huber", "poisson", "tweedie"] | None = None
    tweedie_power: Annotated[float, Field(gt=1, lt=2)] | None = None
    negative_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    user: str | None = None
    item: str | None = None
    time: str | None = None
    weight: str | None = None
    numeric: _Names = ()
    categorical: _Names = ()
    multi: _Names = ()  # each a column, a colon and a separator
    sequence: _Names = ()  # as is this
    candidate: _Names = ()  # one for each sequence
    sequence_length: Annotated[int, Field(ge=1, le=1000)] | None = None
    drop: _Names = ()
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    encoding: Annotated[str, AfterValidator(_as_encoding)] | None = None  # of text files; None is UTF-8
    skip_bad_rows: bool = False

    @property
    def named_targets(self) -> list[str]:
        """The columns that a header is likely to have, if commas set names apart and if they do not."""
        if self.user or self.item:
            return [name for name in (self.user, self.item) if name]
        if isinstance(self.label, str):
            return list(dict.fromkeys([self.label, *map(str.strip, self.label.split(","))]))
        return list(self.label or [DEFAULT_LABEL])


class ModelConfig(_Settings):
    """Which model to build. The fields after `dim` are arguments of the networks that have them."""

    model: str | None = None
    # The smallest holds a word of the filter and one chunk.
    budget: Annotated[int, Field(ge=32), BeforeValidator(_as_bytes)] = DEFAULT_BUDGET
    dim: _Width | None = None
    top: _Widths | None = None
    bottom: _Widths | None = None
    cross_layers: Annotated[int, Field(ge=1, le=64)] | None = None
    cross_rank: _Width | None = None

    def sizes(self) -> dict[str, Any]:
        """Return the sizes that are given."""
        return self.model_dump(exclude={"model", "budget"}, exclude_none=True)


class TrainConfig(_Settings):
    """How to train. Users leave the fields after `single_model` to the model."""

    epochs: _Count = 20  # at most
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    batch_size: _Count | None = None  # over all ranks
    learning_rate: _Rate | None = None
    embedding_learning_rate: _Rate | None = None
    l2: _Rate | None = None  # half of this times the embeddings' squared norm joins the loss of an epoch
    patience: _Count = 4  # evaluations without a better validation loss
    single_model: bool = False  # whether no second model is tried
    optimizer: Literal["adam", "adagrad"] = "adam"
    eval_every: _Count | None = None  # steps
    ema_steps: _Count = 1  # evaluations and the saved model use a moving average over about so many steps
    id_dropout: _Rate = 0.0  # the share of ids that a step takes for unknown ones
    initial_accumulator: _Rate = 0.0  # Adagrad's


class Config(NamedTuple):
    data: DataConfig
    model: ModelConfig
    train: TrainConfig

    def given(self) -> dict[str, Any]:
        return self.data.given() | self.model.given() | self.train.given()


def configure(settings: Mapping[str, Any]) -> Config:
    """Validate flat settings, and sort them into the three configs. None, and other names, are skipped."""
    parts: list[Any] = []
    for part in (DataConfig, ModelConfig, TrainConfig):
        try:
            given = {name: settings[name] for name in part.model_fields if settings.get(name) is not None}
            parts.append(part(**given))
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it must")
            raise InputError(f"{setting(name)} cannot be {settings[name]!r}: {cause}") from None
    return Config(*parts)
