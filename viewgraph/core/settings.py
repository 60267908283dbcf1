"""The settings with their defaults and limits, and their loading. docs/settings.md documents each one."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from viewgraph.core.errors import UserError, find_nearest_name


class SettingsSection(BaseModel):
    """An immutable group of settings. Its field names are the documented names, which manifests also store."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _lowercase_choice(cls, value: object, info: ValidationInfo) -> object:
        is_choice = get_origin(cls.model_fields[str(info.field_name)].annotation) is Literal
        return value.lower() if is_choice and isinstance(value, str) else value

    def get_key_parts(self) -> dict[str, Any]:
        """Return the values by their documented names, for a cache key."""
        return self.model_dump(mode="json")


class InputSettings(SettingsSection):
    image_column: str | None = None
    key_column: str | None = None


class FlickrSettings(SettingsSection):
    count: int = Field(default=100_000, ge=1, le=20_000_000)
    licences: tuple[int, ...] = ()
    calls_per_hour: int = Field(default=3600, ge=1)
    endpoint: str = Field(default="https://api.flickr.com/services/rest/", pattern=r"^https?://[^\s?]+$")

    @field_validator("licences", mode="before")
    @classmethod
    def _split_licences(cls, value: object) -> object:
        return value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()


class FeatureSettings(SettingsSection):
    kind: Literal["vgg", "dinov2", "gist", "fisher"] = "vgg"
    precision: Literal["auto", "fp32"] = "auto"
    padding: Literal["trimmed", "square"] = "trimmed"
    dims: int = Field(default=128, ge=0, le=1024)


class SearchSettings(SettingsSection):
    exact_up_to: int = Field(default=50_000, ge=1000)
    budget_mb: float = Field(default=512, gt=0)


class DuplicateSettings(SettingsSection):
    set_aside: bool = True


class NodeSettings(SettingsSection):
    count: int | None = Field(default=None, ge=4, le=100_000)


class PlaneSettings(SettingsSection):
    search: Literal["coarse-to-fine", "exhaustive"] = "coarse-to-fine"
    shape: Literal["corner", "plane", "both"] = "corner"
    turn: float = Field(default=30, gt=0, le=35)
    tilt: float = Field(default=0, ge=0, le=30)


class EdgeSettings(SettingsSection):
    method: Literal["consensus", "paper"] = "consensus"


class PathSettings(SettingsSection):
    min_photos: int = Field(default=4, ge=2, le=20)


class RefreshSettings(SettingsSection):
    max_drift: float = Field(default=0.25, ge=0)
    max_loss: float = Field(default=0.5, gt=0, le=1)


class GallerySettings(SettingsSection):
    views: int = Field(default=80, ge=1, le=500)


class Settings(SettingsSection):
    seed: int = Field(default=0, ge=0, lt=2**31)
    weights: Path | None = None
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    keep_versions: int = Field(default=3, ge=2)
    input: InputSettings = InputSettings()
    flickr: FlickrSettings = FlickrSettings()
    features: FeatureSettings = FeatureSettings()
    search: SearchSettings = SearchSettings()
    duplicates: DuplicateSettings = DuplicateSettings()
    nodes: NodeSettings = NodeSettings()
    planes: PlaneSettings = PlaneSettings()
    edges: EdgeSettings = EdgeSettings()
    paths: PathSettings = PathSettings()
    refresh: RefreshSettings = RefreshSettings()
    gallery: GallerySettings = GallerySettings()
    spark: dict[str, str] = Field(default={}, repr=False)

    @field_validator("device", mode="before")
    @classmethod
    def _lowercase_device(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    def dump_stored_values(self) -> dict[str, Any]:
        """Return the settings that a model's manifest records.

        The others do not apply to a model, apply to only one machine or one run, or may contain credentials.
        """
        excluded = dict.fromkeys(["spark", "flickr", "gallery", "weights", "device"], True)
        return self.model_dump(mode="json", exclude={**excluded, "refresh": {"max_loss"}})

    def merge_with_stored(self, stored_values: dict[str, Any]) -> Settings:
        """Return the settings in `stored_values`, overridden by those that were set explicitly on this object."""
        explicit_values = self.model_dump(exclude_unset=True, exclude={"spark"})
        merged = load_settings(overrides=_flatten_keys(stored_values) | _flatten_keys(explicit_values))
        return merged.model_copy(update={"spark": self.spark})


def load_settings(conf: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Return the defaults, overridden by the TOML file `conf` and then by `overrides`, such as `{"nodes.count": 500}`.

    An unknown key or an invalid value raises UserError.
    """
    values = _read_toml(Path(conf)) if conf else {}
    values.update(overrides or {})
    try:
        return Settings.model_validate(_nest_keys(values))
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"]))
        raise UserError(f"Setting {key} = {first_error['input']!r}: {first_error['msg']}.") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return _flatten_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 TOML: {error}") from None


def _flatten_keys(nested_values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `nested_values` by dotted key, such as `nodes.count`."""
    values = {}
    for key, value in nested_values.items():
        if isinstance(value, dict):
            values.update(_flatten_keys(value, f"{prefix}{key}."))
        else:
            values[prefix + key] = value
    return values


def _nest_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Group the dotted keys of `values` by section, in lowercase. Spark properties keep their case and full name."""
    known_keys = _flatten_keys(Settings().model_dump())
    nested_values: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        section = section.lower()
        if section == "spark" and name:
            text = str(value).lower() if type(value) is bool else str(value)
            nested_values.setdefault("spark", {})[f"spark.{name}"] = text
        elif key.lower() not in known_keys:
            nearest_key = find_nearest_name(key.lower(), known_keys)
            raise UserError(f"Unknown setting {key!r}. The nearest known one is {nearest_key!r}.")
        elif name:
            nested_values.setdefault(section, {})[name.lower()] = value
        else:
            nested_values[section] = value
    return nested_values
