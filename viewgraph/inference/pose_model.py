"""Everything that gives the images of one category their boxes and azimuths."""

from dataclasses import dataclass, replace
from pathlib import Path

from viewgraph.backbones.registry import AZIMUTH_BACKBONES, COARSE_DINOV2, DINOV2, STUDENT_TRUNK, Backbone
from viewgraph.core.errors import UserError
from viewgraph.core.settings import Settings
from viewgraph.core.stored_names import StageName
from viewgraph.detection.categories import normalize_category
from viewgraph.detection.detector import ObjectDetector
from viewgraph.detection.prompts import PromptEmbeddings
from viewgraph.features.weight_identity import require_same_weights
from viewgraph.inference.student import Student
from viewgraph.pose.estimator import AzimuthEstimator
from viewgraph.storage.arrays import load_arrays
from viewgraph.storage.model import Model, to_model
from viewgraph.storage.paths import StoragePath
from viewgraph.storage.stage_output import StageOutput


@dataclass(frozen=True)
class PoseModel:
    category: str | None
    detector: ObjectDetector
    student: Student | None = None
    estimator: AzimuthEstimator | None = None  # a build fits it after the features

    @classmethod
    def from_category(cls, category: str, weights_directory: Path | None) -> PoseModel:
        """Return the model for a noun alone, which is fitted to no image."""
        detector = ObjectDetector.from_prompts(PromptEmbeddings.from_category(category, weights_directory))
        return cls(category, detector, estimator=AzimuthEstimator.from_prior())

    @classmethod
    def from_calibration(cls, calibration: StageOutput) -> PoseModel:
        has_student = "student" in calibration.metadata
        student = load_arrays(Student, calibration.directory) if has_student else None
        return cls(calibration.metadata["category"], load_arrays(ObjectDetector, calibration.directory), student)

    @classmethod
    def from_model(cls, model: Model) -> PoseModel:
        require_same_weights(model)
        pose_model = cls.from_calibration(model.get_fitted_stage(StageName.CALIBRATION))
        return pose_model.add_estimator(
            load_arrays(AzimuthEstimator, model.get_fitted_stage(StageName.ESTIMATOR).directory)
        )

    def add_estimator(self, estimator: AzimuthEstimator) -> PoseModel:
        """The student reproduces the prior, so it is dropped if `estimator` was fitted to anchors instead."""
        return replace(self, estimator=estimator, student=self.student if estimator.uses_prior else None)

    @property
    def first_backbones(self) -> list[Backbone]:
        """The networks that every image needs."""
        if self.student:
            return [STUDENT_TRUNK]
        return [COARSE_DINOV2, DINOV2] if self.detector.is_calibrated else self.backbones

    @property
    def backbones(self) -> list[Backbone]:
        """The networks that it may run."""
        teacher_backbones = [item for item in AZIMUTH_BACKBONES if self.detector.is_calibrated or item != COARSE_DINOV2]
        return [*teacher_backbones, *([STUDENT_TRUNK] if self.student else [])]


def load_pose_model(model: Model | str | StoragePath | None, category: str | None, settings: Settings) -> PoseModel:
    """Return the PoseModel of a built `model` that has azimuths, or else that of `category`."""
    category = normalize_category(category)
    built_model = None if model is None else to_model(model).require_model()
    if built_model and built_model.has_angles:
        pose_model = PoseModel.from_model(built_model)
        if category and category != pose_model.category:
            raise UserError(
                f"{built_model.path} has the category {pose_model.category!r}, not {category!r}. Give one of the two."
            )
        return pose_model
    if category:
        return PoseModel.from_category(category, settings.weights)
    if built_model:
        raise UserError(f"{built_model.path} has no azimuths. Give a category instead, or build it with one.")
    raise UserError("Labelling needs a category, such as --category car, or a model that has azimuths.")
