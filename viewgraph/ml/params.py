"""The parameters that the estimator and the model share. Their names follow Spark ML's convention."""

from typing import Any, Self

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasInputCol, HasOutputCol

from viewgraph.core.settings import Settings, load_settings


class ViewpointParams(HasInputCol, HasOutputCol):
    settings: Param[dict[str, Any]] = Param(
        Params._dummy(), "settings", "viewgraph's settings by dotted name, such as device", TypeConverters.identity
    )

    def __init__(self, **values: Any) -> None:
        super().__init__()
        self._setDefault(inputCol="content", outputCol="viewpoint", settings={})
        self._set(**{name: value for name, value in values.items() if value is not None})

    def setInputCol(self, value: str) -> Self:
        return self._set(inputCol=value)

    def setOutputCol(self, value: str) -> Self:
        return self._set(outputCol=value)

    def setSettings(self, value: dict[str, Any]) -> Self:
        return self._set(settings=value)

    def load_settings(self) -> Settings:
        return load_settings(overrides=self.getOrDefault(self.settings))
